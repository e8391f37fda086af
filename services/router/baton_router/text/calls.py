"""The ways that models write tool calls, and a reader for each."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from baton_router.text.scanner import Scanner, Waits
from baton_router.text.schema import Schema, branches, properties, type_of

Functions = dict[str, Schema]  # each function's name, and the schema of its arguments

_JSON_HEAD = r'\s*\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*'
_JSON_HEAD += r'"(?:arguments|parameters)"\s*:\s*(?=\{)'
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n</function>")
# Qwen's template writes these in Python's spelling, and so the model does too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class CallFormat:
    """`read` starts after the opener. Where no call follows, it consumes and emits nothing."""

    opener: str
    closer: str
    read: Callable[[Scanner, Functions], Waits[bool]]
    arguments_key: str | None  # None where the call is not JSON
    bare: bool = False  # the opener is optional, and calls come only at the start of a reply


def _read_xml(scanner: Scanner, functions: Functions) -> Waits[bool]:
    head = yield from scanner.take(r"\s*<function=([^<>\n]+)>")
    if not head:
        return False
    scanner.emit("call", head[1])
    scanner.emit("arguments", "{")
    root = functions.get(head[1], {})
    forms = [properties(form)[0] for form in branches(root, root)]
    separator = ""
    while parameter := (yield from scanner.take(r"\s*<parameter=([^<>\n]*)>")):
        scanner.emit("arguments", f"{separator}{_dump(parameter[1])}: ")
        separator = ", "
        schemas = [form[parameter[1]] for form in forms if parameter[1] in form] or [{}]
        types = [option.get("type") for option in branches({"anyOf": schemas}, root)]
        if not (yield from scanner.peek(r"\n</parameter>")):
            yield from scanner.take(r"\n")
        end = yield from _read_value(scanner, types)
        if end is None and scanner.truncated:
            return True
        if end == "\n</function>":
            break
    else:
        if not (yield from scanner.take(r"\s*</function>")) and scanner.truncated:
            # Closing the object would pass off the first arguments as all of them.
            scanner.text = ""
            return True
    scanner.emit("arguments", "}")
    return True


def _read_value(scanner: Scanner, types: list[Any]) -> Waits[str | None]:
    if all(name == "string" for name in types):
        # Strings can be whole files, so they are streamed.
        scanner.emit("arguments", '"')
        end = yield from scanner.until(
            _VALUE_ENDS, lambda text: scanner.emit("arguments", _dump(text)[1:-1])
        )
        if end or not scanner.truncated:
            scanner.emit("arguments", '"')
        return end
    parts: list[str] = []
    end = yield from scanner.until(_VALUE_ENDS, parts.append)
    if end or not scanner.truncated:
        scanner.emit("arguments", _dump(_typed("".join(parts), types)))
    return end


def _typed(text: str, types: list[Any]) -> Any:
    """The value that the text spells, if the schema allows it. Otherwise the text itself."""
    word = text.strip()
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(word, word))
    except (msgspec.DecodeError, RecursionError):
        return text
    name = type_of(value)
    allowed = name in types or (name == "integer" and "number" in types)
    return value if name != "string" and (allowed or "string" not in types) else text


def _read_json(scanner: Scanner, functions: Functions, declared_only: bool = False) -> Waits[bool]:
    head = yield from scanner.peek(_JSON_HEAD)
    if head and (head[1] in functions or not declared_only):
        scanner.consume(head.end())
        scanner.emit("call", head[1])
        yield from scanner.json_object(lambda text: scanner.emit("arguments", text))
        yield from scanner.take(r"[^{}<]*\}")
        return True

    # The keys come in another order, or the arguments are missing or a string: read it whole.
    if not (yield from scanner.peek(r'\s*\{\s*"(?:name|arguments|parameters)"')):
        return False
    parts: list[str] = []
    yield from scanner.json_object(parts.append)
    text = "".join(parts)
    try:
        call = msgspec.json.decode(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        name = arguments = None
    named = isinstance(name, str) and name and (name in functions or not declared_only)
    if not named or not isinstance(arguments, dict):
        scanner.text = text + scanner.text
        return False
    scanner.emit("call", name)
    scanner.emit("arguments", _dump(arguments))
    return True


def _read_bare_json(scanner: Scanner, functions: Functions) -> Waits[bool]:
    # With no tags around it, only the name tells a call from an answer that happens to be JSON.
    return _read_json(scanner, functions, declared_only=True)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


XML = CallFormat("<tool_call>", "</tool_call>", _read_xml, None)
HERMES = CallFormat("<tool_call>", "</tool_call>", _read_json, "arguments")
LLAMA = CallFormat("<|python_tag|>", "", _read_bare_json, "parameters", bare=True)

# By vLLM's names for them.
FORMATS = {"qwen3_xml": XML, "qwen3_coder": XML, "hermes": HERMES, "llama3_json": LLAMA}
