"""Joins the chunks of a choice into the whole choice, which keeps a reply's two forms the same.

Each chunk is encoded as it comes. So a long reply is a few runs of bytes, and not millions of
objects that would have to be encoded at its end while every other stream waits.
"""

from typing import Any

from msgspec import Raw

from baton_router.api.exchange import Pieces, encode

_TEXTS = frozenset({"text", "content", "reasoning", "reasoning_content"})


class _Run(bytearray):
    """The inside of a JSON string, or of an array with a comma before each item."""

    brackets: bytes


class Joined:
    """Texts and arrays grow with each chunk. Of any other field, the last value holds."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}

    def add(self, chunk: dict[str, Any]) -> int:
        """Returns how many bytes it grew by."""
        fields, grown = self._fields, 0
        for key, value in chunk.items():
            is_array = isinstance(value, list)
            if isinstance(value, dict):
                if key not in fields:
                    fields[key] = Joined()
                grown += fields[key].add(value)
            elif is_array or (key in _TEXTS and value is not None):
                if key not in fields:
                    fields[key] = _Run()
                    fields[key].brackets = b"[]" if is_array else b'""'
                inside = b"," * (is_array and bool(value)) + encode(value)[1:-1]
                fields[key] += inside
                grown += len(inside)
            else:
                fields[key] = value
        return grown

    def pieces(self, opening: "Joined | None" = None) -> Pieces:
        """As JSON. `opening` counts as an earlier chunk, and is not copied, since it is shared."""
        before = opening._fields if opening else {}
        pieces: Pieces = []
        for key, value in (self._fields | before | self._fields).items():
            pieces.append(b'%b"%b":' % (b"," if pieces else b"", key.encode()))
            earlier = before.get(key) if key in self._fields else None
            if isinstance(value, Joined):
                pieces += value.pieces(earlier)
            elif isinstance(value, _Run):
                runs = [memoryview(run) for run in (earlier, value) if run]
                if runs and value.brackets == b"[]":
                    runs[0] = runs[0][1:]
                pieces += [value.brackets[:1], *runs, value.brackets[1:]]
            else:
                pieces.append(memoryview(value) if isinstance(value, Raw) else encode(value))
        return [b"{", *pieces, b"}"]
