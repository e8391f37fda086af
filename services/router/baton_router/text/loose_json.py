"""Rewrites JSON as models write it into JSON proper, as it streams. Nothing is evaluated.

Valid JSON passes unchanged. What is neither valid nor one of the known slips stays invalid.
"""

import json
from typing import Any

import msgspec

from baton_router.text.scanner import Scanner, Sink, Waits

_BRACKETS = {"{": "}", "[": "]", "(": "]"}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = r"""([^\s{}\[\]()"',:<]+)(\s*:|\s+[^\s:]|[{}\[\]()"',<])"""
_IN_STRING = ('"', "'", "\\", *map(chr, range(32)))
_SLICE_CHARS = 1024
_ESCAPE = r"""\\(?:["\\/bfnrt']|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})"""


def read(scanner: Scanner, sink: Sink) -> Waits[str | None]:
    """Reads the array or object that comes next, and stops early at a tag or the end.

    Returns the brackets that it lacks then, or None if it stopped inside a string.
    """
    closers: list[str] = []
    held = ""  # a comma and white space, which go if they are the last of their array or object
    while (yield from scanner.peek("[^<]")):
        char = scanner.text[0]
        if char.isspace() or (char == "," and "," not in held):
            held += scanner.consume(1)
            continue
        sink("" if char in "}])" and "," in held else held)
        held = ""
        if char in _BRACKETS:
            closers.append(_BRACKETS[scanner.consume(1)])
            sink("{" if char == "{" else "[")
        elif char in "}])":
            # Where brackets do not pair up, an inner one was left open.
            closer = scanner.consume(1).replace(")", "]")
            while closers:
                sink(last := closers.pop())
                if last == closer or closer == "]":
                    break
            if not closers:
                return ""
        elif char in "\"'":
            if not (yield from _string(scanner, sink)):
                return None
        elif char in ",:":
            sink(scanner.consume(1))
        else:
            word = yield from scanner.peek(_WORD, or_end=True)
            assert word
            text = scanner.consume(len(scanner.text.rstrip()) if word.partial else word.end(1))
            is_key = not word.partial and word[2].endswith(":")
            sink(dump(text) if is_key else _WORDS.get(text, text))
    return "".join(reversed(closers))


def _string(scanner: Scanner, sink: Sink) -> Waits[bool]:
    quote = scanner.consume(1)
    sink('"')
    while char := (yield from scanner.until(_IN_STRING, sink)):
        if char == "\\" and (escape := (yield from scanner.take(_ESCAPE))):
            sink("'" if escape[0] == "\\'" else escape[0].replace("\\x", "\\u00"))
        elif scanner.consume(1) == quote:
            sink('"')
            return True
        else:
            sink(dump(char)[1:-1])
    return False


def load(text: str) -> Any:
    """The array or object that is all of `text`, or None."""
    if text[:1] not in _BRACKETS:
        return None
    scanner, parts = Scanner(), list[str]()
    steps = read(scanner, parts.append)
    for start in range(0, len(text), _SLICE_CHARS):  # a scanner copies its text at every step
        scanner.text += text[start : start + _SLICE_CHARS]
        scanner.ended = start + _SLICE_CHARS >= len(text)
        next(steps, None)
    return decode("".join(parts) + scanner.text)


def decode(text: str, otherwise: Any = None) -> Any:
    """JSON proper."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return otherwise


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
