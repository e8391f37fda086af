"""Reads a call that is written as `<function=f><parameter=x>...`, and types its values."""

from collections import Counter
from collections.abc import Container
from typing import Any

from baton_router.text import loose_json
from baton_router.text.calls import Functions, declared_name
from baton_router.text.json_calls import read_arguments
from baton_router.text.loose_json import dump
from baton_router.text.scanner import Scanner, Sink, Waits
from baton_router.text.schema import Arguments, type_of

VALUE_END = "\n</parameter>\n"  # under a grammar, nothing else ends a value

_NAME = r"""(?:=| name=) ?["']?([^<>\n]{0,256}?)["']? ?(?<!/)>"""
_FUNCTION, _PARAMETER = f"<function{_NAME}", f"<parameter{_NAME}"
_EXACT_FUNCTION, _EXACT_PARAMETER = r"<function=([^<>\n]+)>\n", r"<parameter=([^\n]*)>(?=\n)"
_BODY = r"\s*(?:<parameter|</function>|</tool_call>|\{)"

_NEXT_CALL = r"\s*(?:<tool_call>\s*)?(?:<function=|\{\s*\"name\")"
_CALL_ENDS = rf"(?:\s*</function>)?(?:\s*</tool_call>)?{_NEXT_CALL}"
# What has to come after each closing tag, unless the reply ends, for the tag to end a value.
_GOES_ON = {
    "\n</parameter>": rf"(?:\s*{_PARAMETER}|(?:\s*</function>)?\s*</tool_call>|{_CALL_ENDS})",
    "</parameter>": rf"(?:\s*{_PARAMETER}|{_CALL_ENDS})",
    "</function>": rf"(?:\s*</tool_call>)?{_NEXT_CALL}",
    "</tool_call>": _NEXT_CALL,
}
_CLOSES = r"\s*</(?:function|tool_call)>"
_OPENS = {
    "<parameter": (_PARAMETER, "</parameter>"),
    "<function": (_FUNCTION, "</function>"),
    "<tool_call>": ("<tool_call>", "</tool_call>"),
}
_TAGS = tuple(lead + tag for key in _OPENS for tag in (key, _OPENS[key][1]) for lead in ("", "\n"))
_NOT_JSON = object()


class XmlReader:
    """`enforced` says that a grammar holds the calls to their exact form."""

    def __init__(self, functions: Functions, enforced: bool) -> None:
        self._functions = functions
        self._enforced = enforced

    def read_call(self, scanner: Scanner, tagged: bool) -> Waits[bool]:
        """Where no call comes next, it consumes and emits nothing."""
        pattern = r"\s*" + (_EXACT_FUNCTION if self._enforced else _FUNCTION)
        head = yield from scanner.peek(pattern)
        if not head or not head[1] or not (tagged or head[1] in self._functions):
            return False
        if not (tagged or self._enforced or (yield from scanner.peek(pattern + _BODY))):
            return False
        scanner.consume(head.end())
        name = declared_name(head[1], self._functions) or head[1]
        scanner.emit("call", name)
        if (yield from scanner.peek(r"\s*\{")):
            yield from read_arguments(scanner)
            yield from scanner.take(r"\s*</function>")
        elif (yield from self._parameters(scanner, Arguments(self._functions.get(name, {})))):
            scanner.emit("arguments", "}")
        return True

    def _parameters(self, scanner: Scanner, arguments: Arguments) -> Waits[bool]:
        """False if they were cut off: closing the object would pass off some as all of them."""
        scanner.emit("arguments", "{")
        pattern = r"\s*" + (_EXACT_PARAMETER if self._enforced else _PARAMETER)
        unseen, separator = arguments.names(), ""
        while parameter := (yield from scanner.take(pattern)):
            key = parameter[1]
            unseen.discard(key)
            scanner.emit("arguments", f"{separator}{dump(key)}: ")
            separator, parts, types = ", ", list[str](), arguments.types(key)
            if types == {"string"}:  # strings can be whole files, so they are streamed
                scanner.emit("arguments", '"')
                whole = yield from self._value(
                    scanner, lambda text: scanner.emit("arguments", dump(text)[1:-1]), unseen
                )
            else:
                whole = yield from self._value(scanner, parts.append, unseen)
            if not whole:
                return False
            last = '"' if types == {"string"} else dump(self._typed("".join(parts), types))
            scanner.emit("arguments", last)
        if (yield from scanner.take(r"\s*</function>")):
            return True
        if (yield from scanner.peek(r"\s*</tool_call>")):
            return True
        tag = yield from scanner.peek(r"\s*<(?:/function>|parameter[^<>\n]*>)", or_end=True)
        if tag and tag.partial:  # the reply ends before or inside the next tag
            scanner.text = ""
            return not scanner.truncated
        return True

    def _value(self, scanner: Scanner, sink: Sink, unseen: Container[str]) -> Waits[bool]:
        """Reads a value and its `</parameter>`. False if it was cut off."""
        is_first = True

        def give(text: str) -> None:
            nonlocal is_first
            if text:
                sink(text.removeprefix("\n") if is_first else text)
                is_first = False

        if self._enforced:
            ended = bool((yield from scanner.until((VALUE_END,), give)))
        else:
            ended = yield from self._until_closed(scanner, give, unseen)
        yield from scanner.take(r"\n?</parameter>")
        return ended or not scanner.truncated

    def _until_closed(self, scanner: Scanner, give: Sink, unseen: Container[str]) -> Waits[bool]:
        """Stops before the tag that ends the value, which is one that the call goes on after.

        Tags that the value opens, it is taken to close too. If the call or the reply then ends
        with the value still open, an earlier tag was its end after all. So the text is held back
        from the first tag that may have been.
        """
        opened: Counter[str] = Counter()
        held: list[str] = []
        nested_end = None  # in `held`, the first `</parameter>` that only nesting spoke against

        def sink(text: str) -> None:
            (held.append if held else give)(text)

        def go_back(index: int) -> None:
            scanner.unread("".join(held[index:]))
            del held[index:]

        while marker := (yield from scanner.until(_TAGS, sink)):
            tag, begins_line = marker.lstrip(), marker[0] == "\n"
            if tag in _OPENS:
                pattern, closer = _OPENS[tag]
                if head := (yield from scanner.peek(r"\n?" + pattern)):
                    is_next = begins_line and tag == "<parameter" and head[1] in unseen
                    if is_next and not opened.total():
                        break
                    opened[closer] += 1
                sink(scanner.consume(len(marker)))
                continue
            is_own = tag == "</parameter>"
            goes_on = yield from scanner.peek(marker + _GOES_ON.get(marker, _GOES_ON[tag]), True)
            if goes_on and goes_on.partial and scanner.truncated and not is_own:
                goes_on = None
            if goes_on and not opened[tag]:
                nested_end = None if is_own else nested_end
                break
            may_end = begins_line or goes_on or (yield from scanner.peek(tag + _CLOSES))
            if may_end and not scanner.may_guess:
                break
            if goes_on and is_own and nested_end is None and not opened["</function>"]:
                nested_end = len(held)
            opened[tag] = max(0, opened[tag] - 1)
            (held.append if held or may_end else give)(scanner.consume(len(marker)))
        else:
            if held and not scanner.truncated:
                go_back(0)
            return False
        if nested_end is not None:
            go_back(nested_end)
        give("".join(held))
        return True

    def _typed(self, text: str, types: set[str] | None) -> Any:
        """The value that the text spells, if the schema allows it. Otherwise the text itself."""
        word, may_be_text = text.strip(), types is None or "string" in types
        value = loose_json.decode(word, _NOT_JSON)
        if isinstance(value, str) and not may_be_text:  # quoted once too often
            word, value = value, loose_json.decode(value, _NOT_JSON)
        if value is _NOT_JSON:
            words = {"True": True, "False": False, "None": None, "true": True, "false": False}
            value = words.get(word if may_be_text else word.capitalize(), _NOT_JSON)
        # Under a grammar, and for a tuple, text is the likelier reading.
        if value is _NOT_JSON and not self._enforced and not (may_be_text and word[:1] == "("):
            loose = loose_json.load(word)
            value = _NOT_JSON if loose is None else loose
        if value is _NOT_JSON or isinstance(value, str):
            return text
        return value if types is None or not may_be_text or type_of(value) in types else text
