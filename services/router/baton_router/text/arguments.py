"""Writes arguments that came in tags of their own as one JSON object, and types their values."""

from collections.abc import Callable
from typing import Any

from baton_router.text import loose_json
from baton_router.text.loose_json import dump
from baton_router.text.scanner import Scanner, Sink, Waits
from baton_router.text.schema import type_of

_NOT_JSON = object()


class ArgumentWriter:
    """A call that is cut off must not be closed: that would pass off some arguments as all."""

    def __init__(self, scanner: Scanner, enforced: bool) -> None:
        self._scanner = scanner
        self._enforced = enforced
        self._separator = ""
        self._emit("{")

    def add(
        self, key: str, types: set[str] | None, read: Callable[[Sink], Waits[bool]]
    ) -> Waits[bool]:
        """`read` gives the value's text to its sink. Both return whether that was all of it."""
        self._emit(f"{self._separator}{dump(key)}: ")
        self._separator, parts = ", ", list[str]()
        if types == {"string"}:  # strings can be whole files, so they are streamed
            self._emit('"')
            whole = yield from read(lambda text: self._emit(dump(text)[1:-1]))
            self._emit('"' * whole)
        elif whole := (yield from read(parts.append)):
            self._emit(dump(self._typed("".join(parts), types)))
        return whole

    def close(self) -> None:
        self._emit("}")

    def _emit(self, text: str) -> None:
        self._scanner.emit("arguments", text)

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


def past_json(scanner: Scanner, sink: Sink) -> Waits[None]:
    """Reads an array or object that a grammar holds. Its strings may spell any closing tag."""
    if (yield from scanner.peek(r"[\[{]")):
        yield from loose_json.read(scanner, sink)
