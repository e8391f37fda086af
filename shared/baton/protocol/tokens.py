"""Token ids packed as bytes, so that long prompts are sent, sliced and compared at memory speed."""

from array import array
from collections.abc import Iterable

import numpy as np

TOKEN_BYTES = 4


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(packed: bytes) -> "array[int]":
    return array("i", packed)


def count(packed: bytes) -> int:
    return len(packed) // TOKEN_BYTES


def cut(packed: bytes, start: int, end: int | None = None) -> bytes:
    return packed[start * TOKEN_BYTES : None if end is None else end * TOKEN_BYTES]


def shared_length(run: bytes, tokens: bytes, start: int = 0) -> int:
    """How many leading tokens of `run` equal those of `tokens` from position `start` on."""
    offset = start * TOKEN_BYTES
    if tokens.startswith(run, offset):
        return count(run)
    length = min(count(run), count(tokens) - start)
    if length == 0 or not tokens.startswith(run[:TOKEN_BYTES], offset):
        return 0
    differs = np.frombuffer(run, np.int32, length) != np.frombuffer(
        tokens, np.int32, length, offset
    )
    first = int(differs.argmax())
    return first if differs[first] else length
