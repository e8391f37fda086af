"""Reads a call that is written as `<function=f><parameter=x>...`."""

from collections import Counter
from collections.abc import Container
from functools import partial

from baton_router.text.arguments import ArgumentWriter
from baton_router.text.calls import XML_PARAMETERS, Functions, declared_name
from baton_router.text.json_calls import read_arguments
from baton_router.text.scanner import Scanner, Sink, Waits
from baton_router.text.schema import Arguments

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
        else:
            writer, schema = ArgumentWriter(scanner, self._enforced), self._functions.get(name, {})
            if (yield from self._parameters(scanner, writer, Arguments(schema))):
                writer.close()
        return True

    def _parameters(
        self, scanner: Scanner, writer: ArgumentWriter, arguments: Arguments
    ) -> Waits[bool]:
        """False if they were cut off."""
        pattern = r"\s*" + (_EXACT_PARAMETER if self._enforced else _PARAMETER)
        unseen = arguments.names()
        read = partial(self._value, scanner, unseen=unseen)
        while parameter := (yield from scanner.take(pattern)):
            key = parameter[1]
            unseen.discard(key)
            if not (yield from writer.add(key, arguments.types(key), read)):
                return False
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
            ended = bool((yield from scanner.until((XML_PARAMETERS.value_end,), give)))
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
