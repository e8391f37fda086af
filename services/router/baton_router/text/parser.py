"""Splits a reply's text, as it streams, into reasoning, content and tool calls.

docs/tools.md states the grammar that it reads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

from baton_router.text import json_calls
from baton_router.text.calls import HERMES, CallFormat, Functions
from baton_router.text.dsml_calls import DsmlReader
from baton_router.text.glm_calls import GlmReader
from baton_router.text.kimi_calls import KimiReader
from baton_router.text.scanner import Piece, Prose, Scanner, Waits
from baton_router.text.stops import Stops
from baton_router.text.tagged_calls import TaggedReader

THINK = "<think>"
END_THINK = "</think>"

# `open`: the prompt ends inside the reasoning. `optional`: the model may begin with it.
# `unlikely`: so says --reasoning-parser, but the template knows nothing of reasoning.
Reasoning = Literal["open", "optional", "unlikely", "closed"]


class CallReader(Protocol):
    """Reads the calls of one format."""

    @property
    def starts(self) -> tuple[str, ...]:
        """Where text may stop being prose."""

    @property
    def ends(self) -> tuple[str, ...]:
        """The text of a finished call ends in one of these."""

    def read(self, scanner: Scanner, begins_line: bool) -> Waits[bool]:
        """One call with its tags. Where none comes next, it consumes and emits nothing."""

    def after_call(self, scanner: Scanner) -> Waits[None]:
        """Drops the white space and the closing tags that follow a call."""

    def pass_over(self, scanner: Scanner, start: str, prose: Prose) -> Waits[None]:
        """Gets past one of `starts` that began no call."""


_READERS: dict[str, Callable[[CallFormat, Functions, bool], CallReader]] = {
    "kimi": KimiReader,
    "dsml": DsmlReader,
    "glm": GlmReader,
}


@dataclass(frozen=True)
class Syntax:
    """What one reply may contain."""

    reasoning: Reasoning = "closed"
    calls: CallFormat = HERMES
    functions: Functions = field(default_factory=dict)  # none: calls are not looked for
    parallel: bool = True
    enforced: bool = False  # a grammar holds the reply, so nothing in it is a slip to be mended


class Parser:
    def __init__(self, syntax: Syntax, stops: Stops | None = None) -> None:
        self._syntax = syntax
        self._stops = stops or Stops()
        self._scanner = Scanner()
        reader = _READERS.get(syntax.calls.style, TaggedReader)
        self._reader = reader(syntax.calls, syntax.functions, syntax.enforced)
        self._steps = self._reply()
        self._answering = syntax.reasoning == "closed"  # stop strings apply only then
        self._is_plain = self._answering and not syntax.functions
        self.thinking = syntax.reasoning == "open"
        self.called = False
        self.done = False  # the only call that is allowed is complete

    def feed(self, text: str) -> list[Piece]:
        scanner = self._scanner
        if self._is_plain:
            text = self._stops.feed(text, scanner.ended)
            return [("content", text)] if text else []
        scanner.text += self._stops.feed(text, scanner.ended) if self._answering else text
        next(self._steps, None)
        pieces, scanner.pieces = scanner.pieces, []
        return pieces

    def end(self, text: str = "", truncated: bool = False) -> list[Piece]:
        pieces = self.feed(text)
        self._scanner.ended = True
        self._scanner.truncated = truncated or self._stops.found is not None
        return pieces + self.feed("")

    def _reply(self) -> Waits[None]:
        scanner, syntax = self._scanner, self._syntax
        if syntax.reasoning in ("optional", "unlikely"):
            self.thinking = bool((yield from scanner.take(rf"\s*{THINK}")))
        if self.thinking:
            yield from scanner.skip_space()
            yield from self._reasoning()
            self.thinking = False
            yield from scanner.skip_space()
        if not self._answering:
            self._answering = True
            scanner.text = self._stops.feed(scanner.text, scanner.ended)
        if syntax.functions:
            yield from self._bare_calls() if syntax.calls.bare else self._answer()
        if not self.done:
            yield from scanner.rest(partial(scanner.emit, "content"))

    def _reasoning(self) -> Waits[None]:
        scanner, syntax = self._scanner, self._syntax
        prose, inside = Prose(scanner, "reasoning"), Scanner()
        may_call = syntax.functions and not syntax.calls.bare
        steps = self._drafts(inside, prose) if may_call else inside.rest(prose)

        def feed(text: str) -> None:
            inside.text += text
            next(steps, None)

        closed = yield from scanner.until((END_THINK,), feed if may_call else prose)
        inside.ended, inside.truncated = True, bool(closed) or scanner.truncated
        feed("")
        if closed:
            scanner.consume(len(closed))
        else:
            prose.flush()

    def _drafts(self, inside: Scanner, prose: Prose) -> Waits[None]:
        """Calls in the reasoning are only drafts, unless the model ends its reply with them."""
        while marker := (yield from inside.until(self._reader.starts, prose)):
            read = partial(self._calls, begins_line=prose.begins_line)
            _, text, pieces = yield from inside.attempt(read)
            is_last = text and inside.ended and not inside.text and not inside.truncated
            names = [name for kind, name in pieces if kind == "call"]
            is_closed = text.rstrip().endswith(self._reader.ends)
            if is_last and is_closed and all(name in self._syntax.functions for name in names):
                for kind, part in pieces:
                    if kind == "call" and self.called and not self._syntax.parallel:
                        break
                    self.called = True
                    self._scanner.emit(kind, part)
                prose.restart()
            else:
                prose(text or inside.consume(len(marker)))

    def _calls(self, scanner: Scanner, begins_line: bool) -> Waits[None]:
        while (yield from self._reader.read(scanner, begins_line)):
            yield from self._reader.after_call(scanner)
            begins_line = True

    def _answer(self) -> Waits[None]:
        scanner, reader = self._scanner, self._reader
        prose = Prose(scanner, "content")
        while marker := (yield from scanner.until(reader.starts, prose)):
            if not (yield from reader.read(scanner, prose.begins_line)):
                yield from reader.pass_over(scanner, marker, prose)
                continue
            self.called, self.done = True, not self._syntax.parallel
            if self.done:
                return
            prose.restart()
            yield from reader.after_call(scanner)
            yield from self._calls(scanner, begins_line=True)
        prose.flush()

    def _bare_calls(self) -> Waits[None]:
        scanner, syntax = self._scanner, self._syntax
        yield from scanner.take(rf"\s*{re.escape(syntax.calls.opener)}")
        while (yield from json_calls.read_call(scanner, syntax.functions, tagged=False)):
            self.called, self.done = True, not syntax.parallel
            if self.done:
                return
            yield from scanner.skip_space()
            yield from scanner.take(";")
