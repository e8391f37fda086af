"""An image inside a prompt."""

import hashlib
from collections.abc import Iterable

import numpy as np
from msgspec import Struct


class Image(Struct, frozen=True):
    """`length` and `side` hold however the file says that it is turned, so no router reads that."""

    start: int
    length: int
    side: int  # the longer one of its grid, which is how far it advances rotary positions
    digest: bytes  # of `data`
    data: bytes  # the file

    @property
    def end(self) -> int:
        return self.start + self.length

    def tokens(self) -> list[int]:
        """Negative ids drawn from its content, so that every cache tells two images apart."""
        stream = hashlib.shake_128(self.digest).digest(4 * self.length)
        ids: list[int] = (np.frombuffer(stream, np.int32) | np.int32(-(1 << 31))).tolist()
        return ids


def rotary_lag(images: Iterable[Image], position: int) -> int:
    """How far the rotary position of a token is behind its place, given the images before it."""
    return sum(image.length - image.side for image in images if image.end <= position)
