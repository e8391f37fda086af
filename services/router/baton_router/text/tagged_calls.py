"""Reads the calls in `<tool_call>` tags, in XML or JSON: a model may slip from one to the other."""

from baton_router.text import json_calls
from baton_router.text.calls import CallFormat, Functions
from baton_router.text.scanner import Prose, Scanner, Waits
from baton_router.text.xml_calls import XmlReader

_OPENER = r"(<tool_call>(?:\s*<tool_call>)?(?:\s*```(?:json|xml)?)?)\s*(?:<function|\{)"
_EXACT_OPENER = r"(<tool_call>)\n"
_JSON_NAME = r"""\{\s*["']name["']\s*:\s*["']([^"'\n]{1,256})["']"""
_CLOSER = r"[\s}`]*</tool_call>"
_STRAY_CLOSER = r"</(?:tool_call|function)>"


class TaggedReader:
    ends = "</function>", "</tool_call>", "}"

    def __init__(self, calls: CallFormat, functions: Functions, enforced: bool) -> None:
        self._functions = functions
        self._enforced = enforced
        self._xml = XmlReader(functions, enforced)
        self._is_xml = calls.style == "xml"
        self.starts = calls.opener, "<function" if self._is_xml else "{"

    def read(self, scanner: Scanner, begins_line: bool) -> Waits[bool]:
        if opener := (yield from scanner.peek(_EXACT_OPENER if self._enforced else _OPENER)):
            scanner.consume(opener.end(1))
            called = yield from self._xml.read_call(scanner, tagged=True)
            called = called or (yield from json_calls.read_call(scanner, self._functions, True))
            if not called:
                scanner.text = opener[1] + scanner.text
        elif begins_line and self._is_xml:
            called = yield from self._xml.read_call(scanner, tagged=False)
        else:
            called = begins_line and not self._enforced and (yield from self._lone_json(scanner))
        if called:
            yield from scanner.take(_CLOSER, or_end=True)
        return called

    def _lone_json(self, scanner: Scanner) -> Waits[bool]:
        """JSON without its opener may be an example, so what comes after it must fit a call too."""

        def read(inner: Scanner) -> Waits[bool]:
            if not (yield from json_calls.read_call(inner, self._functions, tagged=False)):
                return False
            after = yield from inner.peek(r"""\s*(?:</?tool_call>|\{\s*["']name["'])""", True)
            return after is not None and not (after.partial and inner.truncated)

        head = yield from scanner.peek(_JSON_NAME)
        if not head or head[1] not in self._functions or not scanner.may_guess:
            return False
        called, text, pieces = yield from scanner.attempt(read)
        for piece in pieces if called else ():
            scanner.emit(*piece)
        scanner.unread("" if called else text)
        return called

    def after_call(self, scanner: Scanner) -> Waits[None]:
        yield from scanner.skip_space()
        while (yield from scanner.take(_STRAY_CLOSER)):
            yield from scanner.skip_space()

    def pass_over(self, scanner: Scanner, start: str, prose: Prose) -> Waits[None]:
        prose(scanner.consume(len(start)))
        yield from ()
