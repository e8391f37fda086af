"""Splits a reply's text, as it streams, into reasoning, content and tool calls."""

import re
from dataclasses import dataclass, field
from typing import Literal

from baton_router.text.calls import CallFormat, Functions
from baton_router.text.scanner import Piece, Scanner, Waits

THINK = "<think>"
END_THINK = "</think>"

# `open`: the prompt ends inside the reasoning. `optional`: the model may begin with it.
Reasoning = Literal["open", "optional", "closed"]


@dataclass(frozen=True)
class Syntax:
    """What one reply may contain."""

    reasoning: Reasoning
    calls: CallFormat
    functions: Functions = field(default_factory=dict)  # none: calls are not looked for
    parallel: bool = True


class Parser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._scanner = Scanner()
        self._steps = self._reply()
        self.thinking = syntax.reasoning == "open"
        self.called = False
        self.done = False  # the only call that is allowed is complete

    def feed(self, text: str) -> list[Piece]:
        scanner = self._scanner
        scanner.text += text
        next(self._steps, None)
        pieces, scanner.pieces = scanner.pieces, []
        return pieces

    def end(self, text: str = "", truncated: bool = False) -> list[Piece]:
        self._scanner.ended = True
        self._scanner.truncated = truncated
        return self.feed(text)

    def _reply(self) -> Waits[None]:
        scanner, syntax = self._scanner, self._syntax
        if syntax.reasoning == "optional":
            self.thinking = bool((yield from scanner.take(rf"\s*{THINK}")))
        if self.thinking:
            yield from scanner.skip_space()
            yield from scanner.prose("reasoning", END_THINK)
            scanner.consume(len(END_THINK))
            self.thinking = False
            yield from scanner.skip_space()
        if syntax.functions:
            yield from self._bare_calls() if syntax.calls.bare else self._tagged_calls()
        if not self.done:
            yield from scanner.rest("content")

    def _tagged_calls(self) -> Waits[None]:
        scanner, calls = self._scanner, self._syntax.calls
        while not self.done:
            space = yield from scanner.prose("content", calls.opener)
            if space is None:
                return
            scanner.consume(len(calls.opener))
            if not (yield from self._call()):
                scanner.emit("content", space + calls.opener)

    def _bare_calls(self) -> Waits[None]:
        scanner = self._scanner
        yield from scanner.take(rf"\s*{re.escape(self._syntax.calls.opener)}")
        while not self.done and (yield from self._call()):
            if not self.done:
                yield from scanner.take(";")

    def _call(self) -> Waits[bool]:
        scanner, syntax = self._scanner, self._syntax
        if not (yield from syntax.calls.read(scanner, syntax.functions)):
            return False
        self.called = True
        if syntax.calls.closer:
            closed = yield from scanner.take(rf"\s*{re.escape(syntax.calls.closer)}")
            if (
                not closed
                and scanner.ended
                and syntax.calls.closer.startswith(scanner.text.strip())
            ):
                scanner.text = ""
        self.done = not syntax.parallel
        if not self.done:
            yield from scanner.skip_space()
        return True
