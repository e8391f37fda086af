"""Lets a parser of streamed text be written as if it had all the text.

A parser is a generator that yields when it needs more. Nothing here decides before the text
leaves no doubt, which is why the result is the same wherever the text was cut.
"""

from collections.abc import Callable, Generator
from typing import Literal, TypeVar

import regex  # type: ignore[import-untyped]

T = TypeVar("T")
Waits = Generator[None, None, T]

# `call` holds a function's name, and the `arguments` that follow join to its JSON object.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]


def unfinished(text: str, marker: str) -> int:
    """Where the end of `text` begins to spell `marker` without completing it, or its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet consumed
        self.ended = False
        self.truncated = False  # it ended at the length limit, not by the model's choice
        self.pieces: list[Piece] = []

    def emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self.pieces and self.pieces[-1][0] == kind:
            text = self.pieces.pop()[1] + text
        self.pieces.append((kind, text))

    def consume(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, pattern: str) -> Waits[regex.Match | None]:
        """Match what comes next. More text must not be able to change a match that is complete."""
        compiled = regex.compile(pattern, regex.DOTALL)
        while True:
            match = compiled.match(self.text, partial=not self.ended)
            if match is None or not match.partial:
                return match
            yield

    def take(self, pattern: str) -> Waits[regex.Match | None]:
        match = yield from self.peek(pattern)
        if match:
            self.consume(match.end())
        return match

    def skip_space(self) -> Waits[None]:
        while True:
            self.text = self.text.lstrip()
            if self.text or self.ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Waits[str | None]:
        """Give `sink` the text before the first marker. Consume and return that marker, if any."""
        while True:
            text = self.text
            found = min(((text.index(m), m) for m in markers if m in text), default=None)
            doubt = len(text) if self.ended else min(unfinished(text, m) for m in markers)
            if found and found[0] <= doubt:
                sink(self.consume(found[0]))
                return self.consume(len(found[1]))
            sink(self.consume(doubt))
            if self.ended:
                return None
            yield

    def prose(self, kind: Kind, marker: str) -> Waits[str | None]:
        """Emit the text before `marker`, and leave the marker unconsumed.

        Returns the white space in front of it, which is not emitted, or None if it never comes.
        """
        space = ""

        def sink(text: str) -> None:
            nonlocal space
            if words := text.rstrip():
                self.emit(kind, space + words)
                space = ""
            space += text[len(words) :]

        if (yield from self.until((marker,), sink)):
            self.text = marker + self.text
            return space
        self.emit(kind, space)
        return None

    def rest(self, kind: Kind) -> Waits[None]:
        while True:
            self.emit(kind, self.consume(len(self.text)))
            if self.ended:
                return
            yield

    def json_object(self, sink: Callable[[str], object], depth: int = 0) -> Waits[bool]:
        """Give `sink` the text up to the bracket that closes the object. False if none does."""
        quoted = escaped = False
        while True:
            for index, char in enumerate(self.text):
                if quoted:
                    quoted = escaped or char != '"'
                    escaped = not escaped and char == "\\"
                elif char == '"':
                    quoted = True
                elif char in "{[":
                    depth += 1
                elif char in "}]":
                    depth -= 1
                    if depth == 0:
                        sink(self.consume(index + 1))
                        return True
            sink(self.consume(len(self.text)))
            if self.ended:
                return False
            yield
