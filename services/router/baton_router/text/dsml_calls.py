"""Reads DeepSeek's calls, which are tags that each hold the token DSML.

No such tag is ever content or part of a value. One that fits nowhere is dropped, and a call that
cannot be read to its end keeps unfinished arguments, so that no client runs it.
"""

import re
from dataclasses import dataclass
from functools import partial

from baton_router.text import loose_json
from baton_router.text.arguments import ArgumentWriter, past_json
from baton_router.text.calls import BAR, DSML, CallFormat, Functions, declared_name
from baton_router.text.scanner import Prose, Scanner, Sink, Waits, drop
from baton_router.text.schema import Arguments

_MARK = rf"[{BAR}|]{{1,2}}DSML[{BAR}|]{{0,2}}"
_STARTS = (*(f"{lead}{bars}DSML" for lead in ("<", "</") for bars in (BAR, BAR * 2, "|")), DSML)
_PLAIN_END = "</parameter>"
_IN_VALUE = (*_STARTS, *(f"\n{start}" for start in _STARTS), _PLAIN_END)

_SECTION = rf"<{_MARK} ?\w*calls?>"
_EXACT_PARAMETER = rf'\s*<{DSML}parameter name="([^\n{BAR}]{{0,1024}}?)" string="(true|false)">'
_AFTER_PLAIN_END = rf"{_PLAIN_END}\s*(?:<{_MARK}parameter|</{_MARK}invoke)"
# A tag that lacks its `>` ends with its line, or where the next one begins.
_TAG = rf"\s*(?:<|{DSML} ?(?:invoke|parameter|\w*calls))[^<>\n]{{0,1024}}[<>\n]"
_PARTS = re.compile(rf"\s*(?:<(/?))?({_MARK})? ?(/?)(\w*)(.*)", re.DOTALL)
_NAME = re.compile(rf"""\bname\s*=\s*["']?([^"'>{BAR}]+?)(?:["'>]|\s+string\b)""")
_STRING = re.compile(r"""\bstring\s*=\s*["']?(true|false)""")


@dataclass(frozen=True)
class _Tag:
    length: int  # with the white space before it
    word: str  # after a `/` if it closes
    marked: bool = True
    name: str | None = None  # only if the tag is whole
    string: str | None = None
    is_last: bool = False  # the reply ends in it or before it


def _peek_tag(scanner: Scanner) -> Waits[_Tag | None]:
    if exact := (yield from scanner.peek(_EXACT_PARAMETER)):
        return _Tag(exact.end(), "parameter", True, exact[1], exact[2])
    if not (match := (yield from scanner.peek(_TAG, or_end=True))):
        return None
    text = match[0] if match.partial or match[0][-1] == ">" else match[0][:-1]
    parts = _PARTS.match(text)
    assert parts
    name, string = _NAME.search(parts[5]), _STRING.search(parts[5])
    return _Tag(
        len(text),
        "/" * bool(parts[1] or parts[3]) + parts[4],
        bool(parts[2]),
        name[1] if name and text[-1] == ">" else None,
        string[1] if string else None,
        match.partial,
    )


def _drop_half_tag(scanner: Scanner) -> Waits[None]:
    """Next to other markup, a `<` or `</` that ends the reply was to be a tag too."""
    if (half := (yield from scanner.peek(r"\s*(?:</.|<[^/])", or_end=True))) and half.partial:
        scanner.text = ""


class DsmlReader:
    starts = _STARTS
    ends = "invoke>", "calls>"

    def __init__(self, calls: CallFormat, functions: Functions, enforced: bool) -> None:
        self._functions = functions
        self._enforced = enforced

    def read(self, scanner: Scanner, begins_line: bool) -> Waits[bool]:
        """Its tags may lack their token too, after the section's opener or after another call."""
        opener = yield from scanner.take(_SECTION)
        tag = yield from _peek_tag(scanner)
        if not (tag and tag.word == "invoke" and tag.name and (tag.marked or not self._enforced)):
            scanner.text = (opener[0] if opener else "") + scanner.text
            return False
        closes_itself = scanner.consume(tag.length).endswith("/>")
        name = declared_name(tag.name, self._functions) or tag.name
        scanner.emit("call", name)
        if closes_itself:
            scanner.emit("arguments", "{}")
        elif not (yield from self._arguments(scanner, Arguments(self._functions.get(name, {})))):
            # What follows may be the rest of a value, and an example in it must not become a call.
            yield from scanner.rest(drop)
        return True

    def after_call(self, scanner: Scanner) -> Waits[None]:
        while (tag := (yield from _peek_tag(scanner))) and tag.marked and tag.word[:1] == "/":
            scanner.consume(tag.length)
        yield from _drop_half_tag(scanner)
        yield from scanner.skip_space()

    def pass_over(self, scanner: Scanner, start: str, prose: Prose) -> Waits[None]:
        prose.restart()
        tag = yield from _peek_tag(scanner)
        scanner.consume(tag.length if tag and tag.marked else len(start))
        if tag and tag.word == "parameter" and tag.name:  # of a call that has no name
            yield from self._value(scanner, tag, drop)
        yield from _drop_half_tag(scanner)

    def _arguments(self, scanner: Scanner, arguments: Arguments) -> Waits[bool]:
        """Through the call's closing tag. False if they were cut off or cannot be read."""
        if (yield from scanner.peek(r"\s*\{")):
            return (yield from self._object(scanner))
        writer = ArgumentWriter(scanner, self._enforced)
        while (tag := (yield from _peek_tag(scanner))) and not tag.is_last:
            if tag.word == "/parameter":
                scanner.consume(tag.length)
            elif tag.word == "parameter" and tag.name is not None:
                scanner.consume(tag.length)
                types = arguments.types(tag.name)
                if tag.string == "true" and (types is None or "string" in types):
                    types = {"string"}
                if not (yield from writer.add(tag.name, types, partial(self._value, scanner, tag))):
                    return False
            else:
                break
        if whole := (yield from self._end(scanner)):
            writer.close()
        return whole

    def _object(self, scanner: Scanner) -> Waits[bool]:
        """The model wrote JSON in place of the parameters."""
        parts: list[str] = []
        yield from scanner.until((*_STARTS, "</invoke>"), parts.append, drops_half=True)
        value = loose_json.load("".join(parts).strip())
        whole = isinstance(value, dict) and (yield from self._end(scanner))
        scanner.emit("arguments", loose_json.dump(value) if whole else "{")
        return whole

    def _end(self, scanner: Scanner) -> Waits[bool]:
        """Whether the call ends here: with a closing tag, the next call, or the model's choice."""
        tag = yield from _peek_tag(scanner)
        if tag and tag.word == "invoke":
            return True
        if not tag or (tag.is_last and scanner.truncated):
            return False
        closes = tag.word[:1] == "/" and (tag.marked or tag.word == "/invoke")
        scanner.consume(tag.length)
        return closes or (tag.is_last and tag.word in ("", "/"))

    def _value(self, scanner: Scanner, opener: _Tag, sink: Sink) -> Waits[bool]:
        """Reads a value and its closing tag. False if it was cut off or ran into other markup."""
        if self._enforced and opener.string == "false":
            yield from past_json(scanner, sink)
        while start := (yield from scanner.until(_IN_VALUE, sink, drops_half=True)):
            if start == _PLAIN_END:
                if opener.marked and not (yield from scanner.peek(_AFTER_PLAIN_END)):
                    sink(scanner.consume(len(start)))
                    continue
                scanner.consume(len(start))
                return True
            tag = yield from _peek_tag(scanner)
            if not tag or (tag.is_last and scanner.truncated):
                return False
            if tag.word[:1] != "/" or tag.word == "/invoke" or tag.word.endswith("calls"):
                return tag.word == "parameter" or tag.word[:1] == "/"  # its own tag is missing
            sink("\n" if scanner.consume(tag.length)[0] == "\n" else "")
            return True
        return not scanner.truncated
