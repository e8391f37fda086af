"""The disk tier's format. A file holds one page, or one prefix's description and slot.

    header       magic, version, key, the description's length, the checksum of the data
    description  of a prefix only, in msgpack: fingerprint, salt and tokens
    data         each rank's share in turn, as it lies in that rank's pool

A key hashes the fingerprint, the salt and every token up to the file's end. It is the file's name
too, so prefixes that share a page share its file, whichever workers wrote them.
"""

import hashlib
import struct
from collections.abc import Iterable
from typing import BinaryIO

import xxhash
from msgspec import DecodeError, Struct, msgpack

from baton.protocol.tokens import count, cut

VERSION = 1
MAGIC = b"BATON-KV"
MAX_DESCRIPTION_BYTES = 1 << 26

HEADER = struct.Struct("<8sI32sI16s")


class BadFile(OSError):
    """It is cut off, changed, or not what its name says."""


class Description(Struct, frozen=True):
    fingerprint: dict[str, str]
    salt: str
    tokens: bytes

    def encode(self) -> bytes:
        return msgpack.encode(self, order="sorted")

    def key(self) -> bytes:
        return hashlib.sha256(b"prefix" + self.encode()).digest()

    def page_keys(self, page_tokens: int) -> list[bytes]:
        """The last page may be partly filled, and is then no other prefix's."""
        start = Description(self.fingerprint, self.salt, b"").encode()
        running, keys = hashlib.sha256(b"page" + start), []
        for first in range(0, count(self.tokens), page_tokens):
            running.update(cut(self.tokens, first, first + page_tokens))
            keys.append(running.digest())
        return keys


def write(file: BinaryIO, key: bytes, description: bytes, data: list[memoryview]) -> None:
    file.write(HEADER.pack(MAGIC, VERSION, key, len(description), _checksum(data)) + description)
    file.writelines(data)


def read_into(file: BinaryIO, key: bytes, data: list[memoryview]) -> None:
    length, checksum = _read_header(file, key)
    file.seek(length, 1)
    for view in data:
        if file.readinto(view) != len(view):  # type: ignore[attr-defined]
            raise BadFile("it is cut off")
    if _checksum(data) != checksum:
        raise BadFile("its checksum is wrong")


def read_description(file: BinaryIO, key: bytes) -> Description:
    length, _ = _read_header(file, key)
    try:
        description = msgpack.decode(file.read(length), type=Description)
    except (DecodeError, UnicodeDecodeError):
        raise BadFile("its description cannot be read") from None
    if description.key() != key:
        raise BadFile("its description is of another prefix")
    return description


def _read_header(file: BinaryIO, key: bytes) -> tuple[int, bytes]:
    header = file.read(HEADER.size)
    if len(header) < HEADER.size:
        raise BadFile("it is cut off")
    *identity, length, checksum = HEADER.unpack(header)
    if identity != [MAGIC, VERSION, key] or length > MAX_DESCRIPTION_BYTES:
        raise BadFile("its header is of another file or version")
    return length, checksum


def _checksum(data: Iterable[memoryview]) -> bytes:
    checksum = xxhash.xxh3_128()
    for view in data:
        checksum.update(view)
    return checksum.digest()
