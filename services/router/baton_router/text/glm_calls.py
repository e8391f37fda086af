"""Reads GLM's calls: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""

from functools import partial

from baton_router.text.arguments import ArgumentWriter, past_json
from baton_router.text.calls import CallFormat, Functions, declared_name
from baton_router.text.scanner import Prose, Scanner, Sink, Waits, drop
from baton_router.text.schema import Arguments

_HEAD = r"<tool_call>\s*([^<>\s]{1,256})\s*(?:<arg_key>|</tool_call>)"
_KEY = r"\s*<arg_key>([^\n]{0,1024}?)</arg_key>\s*<arg_value>"
_VALUE_END, _CALL_END = "</arg_value>", "</tool_call>"
# What has to come after each closing tag, unless the reply ends, for the tag to end a value.
_GOES_ON = {_VALUE_END: r"\s*(?:<arg_key>|</?tool_call>)", _CALL_END: r"\s*<tool_call>"}


class GlmReader:
    starts = ("<tool_call>",)
    ends = (_CALL_END,)

    def __init__(self, calls: CallFormat, functions: Functions, enforced: bool) -> None:
        self._functions = functions
        self._enforced = enforced

    def read(self, scanner: Scanner, begins_line: bool) -> Waits[bool]:
        if not (head := (yield from scanner.peek(_HEAD))):
            return False
        scanner.consume(head.end(1))
        name = declared_name(head[1], self._functions) or head[1]
        scanner.emit("call", name)
        writer = ArgumentWriter(scanner, self._enforced)
        arguments = Arguments(self._functions.get(name, {}))
        while key := (yield from scanner.take(_KEY)):
            types = arguments.types(key[1])
            if not (yield from writer.add(key[1], types, partial(self._value, scanner, types))):
                return True
        end = yield from scanner.peek(r"\s*</?tool_call>", or_end=True)
        if end and not (end.partial and scanner.truncated):
            writer.close()
        else:  # cut off, or a key that cannot be read: the arguments stay unfinished
            yield from scanner.until((_CALL_END,), drop)
        yield from scanner.take(rf"\s*{_CALL_END}", or_end=True)
        return True

    def after_call(self, scanner: Scanner) -> Waits[None]:
        yield from scanner.skip_space()

    def pass_over(self, scanner: Scanner, start: str, prose: Prose) -> Waits[None]:
        prose(scanner.consume(len(start)))
        yield from ()

    def _value(self, scanner: Scanner, types: set[str] | None, sink: Sink) -> Waits[bool]:
        """Reads a value and its closing tag. False if it was cut off."""
        if self._enforced and types and "string" not in types:
            yield from past_json(scanner, sink)
        closers = (_VALUE_END,) if self._enforced else tuple(_GOES_ON)
        while tag := (yield from scanner.until(closers, sink, drops_half=True)):
            if (yield from scanner.peek(tag + _GOES_ON[tag], or_end=True)):
                yield from scanner.take(_VALUE_END)
                return True
            sink(scanner.consume(len(tag)))
        return not scanner.truncated
