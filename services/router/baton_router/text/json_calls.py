"""Reads a call that is written as `{"name": ..., "arguments": {...}}`."""

from baton_router.text import loose_json
from baton_router.text.calls import Functions, declared_name
from baton_router.text.scanner import Scanner, Waits

_HEAD = r"""\s*\{\s*(?:"type":\s*"function",\s*)?["']name["']\s*:\s*["']([^"'\\]+)["']\s*,\s*"""
_HEAD += r"""["'](?:arguments|parameters)["']\s*:\s*(?=\{)"""
_OTHER_HEAD = r"""\s*\{\s*["']?(?:name|arguments|parameters)["':]"""


def read_call(scanner: Scanner, functions: Functions, tagged: bool) -> Waits[bool]:
    """Where no call comes next, it consumes and emits nothing.

    With no tag before it, only the name tells a call from an answer that happens to be JSON.
    """

    def resolved(written: object) -> str | None:
        if not isinstance(written, str):
            return None
        if tagged:
            return declared_name(written, functions) or written
        return written if written in functions else None

    if head := (yield from scanner.peek(_HEAD)):
        if not (name := resolved(head[1])):
            return False
        scanner.consume(head.end())
        scanner.emit("call", name)
        yield from read_arguments(scanner)
        yield from scanner.take(r"[^{}<]*\}")
        return True

    # The keys come in another order, or the arguments are missing or a string: read it whole.
    if not scanner.may_guess or not (yield from scanner.peek(_OTHER_HEAD)):
        return False
    _, text, pieces = yield from scanner.attempt(read_arguments)
    call = loose_json.decode("".join(part for _, part in pieces), {})
    name = resolved(call.get("name"))
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = loose_json.load(arguments.strip())
    elif tagged and not call.keys() & {"arguments", "parameters"}:
        arguments = {key: value for key, value in call.items() if key != "name"}
    if not name or not isinstance(arguments, dict):
        scanner.unread(text)
        return False
    scanner.emit("call", name)
    scanner.emit("arguments", loose_json.dump(arguments))
    return True


def read_arguments(scanner: Scanner) -> Waits[None]:
    """Brackets that the model left open are closed, unless it was cut off."""
    yield from scanner.skip_space()
    lacking = yield from loose_json.read(scanner, lambda text: scanner.emit("arguments", text))
    if lacking and (scanner.text or not scanner.truncated):
        scanner.emit("arguments", lacking)
