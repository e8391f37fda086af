"""A custom tool takes plain text, which the model writes as its function's one argument."""

import json
import re
from collections.abc import Iterator

from baton_router.api.arguments import INPUT, salvaged
from baton_router.api.toolbox import Toolbox
from baton_router.text.scanner import Piece

_INPUT_BEGINS = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_INPUT_BEGINS_WITHIN = 256
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_LONGEST_ESCAPE = 12
_CHARACTERS = re.compile(rf'(?:[^"\\]+|{_ESCAPE})*')


class CustomInputs:
    """Follows one choice's pieces, and makes the `arguments` of a custom tool's call its text."""

    def __init__(self, tools: Toolbox) -> None:
        self._tools = tools
        self._input: _Input | None = None

    def convert(self, pieces: list[Piece], last: bool) -> list[Piece]:
        return [piece for piece in self._converted(pieces, last) if piece[1]]

    def _converted(self, pieces: list[Piece], last: bool) -> Iterator[Piece]:
        for kind, text in pieces:
            if self._input and kind == "arguments":
                text = self._input.feed(text)
            elif self._input:
                yield "arguments", self._input.end()
                self._input = None
            if kind == "call" and self._tools.origin(text).type == "custom":
                self._input = _Input()
            yield kind, text
        if self._input and last:
            yield "arguments", self._input.end()


class _Input:
    """Takes the text out of one call's arguments, as they stream."""

    def __init__(self) -> None:
        self._text = ""
        self._begun = False

    def feed(self, arguments: str) -> str:
        self._text += arguments
        if not self._begun and (head := _INPUT_BEGINS.match(self._text, 0, _INPUT_BEGINS_WITHIN)):
            self._begun, self._text = True, self._text[head.end() :]
        return self._read(_LONGEST_ESCAPE) if self._begun else ""

    def end(self) -> str:
        if self._begun:
            return self._read(_LONGEST_ESCAPE if '"' not in self._text else 1)
        # The model gave the parameter another name or type.
        arguments = salvaged(self._text) if self._text.strip() else {}
        values = [arguments[INPUT]] if INPUT in arguments else list(arguments.values())
        if len(values) != 1:
            return self._text if values else ""
        return values[0] if isinstance(values[0], str) else json.dumps(values[0])

    def _read(self, undecided: int) -> str:
        """A backslash that begins no escape is kept, once `undecided` characters show that."""
        parts, text, at = [], self._text, 0
        while characters := _CHARACTERS.match(text, at):
            parts.append(json.loads(f'"{characters[0]}"', strict=False))
            at = characters.end()
            if not text.startswith("\\", at) or len(text) - at < undecided:
                break
            parts.append("\\")
            at += 1
        self._text = text[at : at + 1] if text.startswith('"', at) else text[at:]
        return "".join(parts)
