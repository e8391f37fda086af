"""Lets a parser of streamed text be written as if it had all the text.

A parser is a generator that yields when it needs more. Nothing here decides before the text
leaves no doubt, which is why the result is the same wherever the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Literal, TypeVar

import regex  # type: ignore[import-untyped]

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]

# `call` holds a function's name, and the `arguments` that follow join to its JSON object.
Kind = Literal["reasoning", "content", "call", "arguments"]
Piece = tuple[Kind, str]

_MOST_REREAD_CHARS = 2**16


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet consumed
        self.ended = False
        self.truncated = False  # it was cut off, and did not end by the model's choice
        self.pieces: list[Piece] = []
        self._reread = 0

    def emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self.pieces and self.pieces[-1][0] == kind:
            text = self.pieces.pop()[1] + text
        self.pieces.append((kind, text))

    def consume(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def unread(self, text: str) -> None:
        self.text = text + self.text
        self._reread += len(text)

    @property
    def may_guess(self) -> bool:
        """Whether to try a reading that may have to be taken back. Too many take quadratic time."""
        return self._reread < _MOST_REREAD_CHARS

    def peek(self, pattern: str, or_end: bool = False) -> Waits[regex.Match | None]:
        """Match what comes next. More text must not be able to change a match that is complete.

        With `or_end`, it also matches if the text ends before anything has failed to match.
        """
        compiled = _compiled(pattern)
        while True:
            match = compiled.match(self.text, partial=or_end or not self.ended)
            if match is None or not match.partial or self.ended:
                return match
            yield

    def take(self, pattern: str, or_end: bool = False) -> Waits[regex.Match | None]:
        match = yield from self.peek(pattern, or_end)
        if match:
            self.consume(match.end())
        return match

    def skip_space(self) -> Waits[None]:
        while True:
            self.text = self.text.lstrip()
            if self.text or self.ended:
                return
            yield

    def until(
        self, markers: tuple[str, ...], sink: Sink, drops_half: bool = False
    ) -> Waits[str | None]:
        """Give `sink` the text before the first marker, and return that marker, unconsumed.

        With `drops_half`, the start of a marker at the very end of the text is left out.
        """
        whole, begun, longest = _searches(markers)
        while True:
            text = self.text
            found = whole.search(text)
            doubt = None if self.ended else begun.search(text, max(0, len(text) - longest))
            certain = doubt.start() if doubt else len(text)
            if found and found.start() <= certain:
                sink(self.consume(found.start()))
                return found[0]
            if self.ended and drops_half:
                half = begun.search(text, max(0, len(text) - longest))
                self.text = text[: half.start()] if half else text
            sink(self.consume(certain))
            if self.ended:
                return None
            yield

    def rest(self, sink: Sink) -> Waits[None]:
        while True:
            sink(self.consume(len(self.text)))
            if self.ended:
                return
            yield

    def attempt(self, read: Callable[["Scanner"], Waits[T]]) -> Waits[tuple[T, str, list[Piece]]]:
        """Run `read` with nothing emitted. Returns its result, its text and its pieces."""
        inner = Scanner()
        inner._reread = self._reread
        steps, texts, pieces = read(inner), list[str](), list[Piece]()
        while True:
            texts.append(self.consume(len(self.text)))
            inner.text += texts[-1]
            inner.ended, inner.truncated = self.ended, self.truncated
            try:
                next(steps)
            except StopIteration as stop:
                self.text, self._reread, text = inner.text, inner._reread, "".join(texts)
                return stop.value, text[: len(text) - len(inner.text)], pieces + inner.pieces
            pieces += inner.pieces
            inner.pieces = []
            yield


class Prose:
    """A sink that holds back the white space at the end of its text, in case a tag comes next."""

    def __init__(self, scanner: Scanner, kind: Kind) -> None:
        self._scanner = scanner
        self._kind = kind
        self._space = ""
        self._blank = True  # no word has come since the start or the last call

    def __call__(self, text: str) -> None:
        if words := text.rstrip():
            self._scanner.emit(self._kind, self._space + words)
            self._space, self._blank = "", False
        self._space += text[len(words) :]

    @property
    def begins_line(self) -> bool:
        return self._blank or self._space.endswith("\n")

    def restart(self) -> None:
        self._space, self._blank = "", True

    def flush(self) -> None:
        self._scanner.emit(self._kind, self._space)


def drop(text: str) -> None:
    """The sink for text that goes nowhere."""


@cache
def _compiled(pattern: str) -> regex.Pattern:
    """Patterns are constants. None is made from a request."""
    return regex.compile(pattern, regex.DOTALL)


@cache
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For a whole marker, and for the start of one at the end of a text. None begins another."""
    starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers))
