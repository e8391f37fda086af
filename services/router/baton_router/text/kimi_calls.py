"""Reads Kimi's calls: an id that holds the function's name, and JSON, between control tokens."""

import re

from baton_router.text.calls import (
    KIMI_ARGUMENTS,
    KIMI_CALL,
    KIMI_CALL_END,
    CallFormat,
    Functions,
    declared_name,
)
from baton_router.text.json_calls import read_arguments
from baton_router.text.scanner import Prose, Scanner, Waits, drop

_CALL, _ARGUMENTS, _END = map(re.escape, (KIMI_CALL, KIMI_ARGUMENTS, KIMI_CALL_END))
_ID = rf"\s*([^<{{\s][^<{{\n]{{0,300}})\s*(?:{_ARGUMENTS}|{_END}|\{{)"


class KimiReader:
    def __init__(self, calls: CallFormat, functions: Functions, enforced: bool) -> None:
        self._functions = functions
        opener = re.escape(calls.opener)
        self._head = rf"(?:{opener}\s*(?:{_CALL})?|{_CALL}){_ID}"
        self._closer = rf"\s*(?:{_END}|{re.escape(calls.closer)})"
        self.starts = calls.tokens
        self.ends = calls.closer, KIMI_CALL_END, "}"

    def read(self, scanner: Scanner, begins_line: bool) -> Waits[bool]:
        if not (head := (yield from scanner.peek(self._head))):
            return False
        scanner.consume(head.end(1))
        scanner.emit("call", self._name(head[1].rstrip()))
        yield from scanner.take(rf"\s*{_ARGUMENTS}")
        if (yield from scanner.peek(r"\s*\{")):
            yield from read_arguments(scanner)
            yield from scanner.take(rf"[\s}}]*{_END}", or_end=True)
            return True
        # Whatever else stands here is for the client to refuse.
        parts: list[str] = []
        closed = yield from scanner.until(self.starts, parts.append, drops_half=True)
        scanner.emit("arguments", "".join(parts).strip() or ("{}" if closed else "{"))
        return True

    def after_call(self, scanner: Scanner) -> Waits[None]:
        while (yield from scanner.take(self._closer)):
            pass
        yield from scanner.skip_space()

    def pass_over(self, scanner: Scanner, start: str, prose: Prose) -> Waits[None]:
        """Control tokens are never content, and nor are the parts of a call that has no name."""
        prose.restart()
        scanner.consume(len(start))
        if start in (KIMI_CALL, KIMI_ARGUMENTS):
            yield from scanner.until(self.starts, drop)

    def _name(self, id: str) -> str:
        """Of `functions.NAME:N`. A model may copy ids from which a client took the punctuation."""
        written = re.sub(r":\d+$", "", id).removeprefix("functions.")
        if known := declared_name(written, self._functions):
            return known
        rest = id.removeprefix("functions").lstrip("._")
        fitting = [
            name
            for name in self._functions
            if rest.startswith(name) and rest[len(name) :].lstrip(":_").isdecimal()
        ]
        return max(fitting, key=len, default=written or id)
