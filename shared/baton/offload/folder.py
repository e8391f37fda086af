"""The disk tier's folder, which the workers of a machine may share. Every call waits for the disk.

Whoever changes the folder holds the lock on its `usage` file, which counts the bytes in it.
Readers take no lock, and nothing is synced: a file that is gone or damaged is a miss. The files
used longest ago are deleted first, and a page is always dated after every prefix that needs it.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from baton.offload import files
from baton.offload.files import BadFile, Description

AFTER_SWEEP = 0.9  # of the size. A sweep looks at every file, so it makes room for many writes
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}")
_COUNT_BYTES = 20

Data = list[memoryview]


class Folder:
    def __init__(
        self, parent: Path, size: int, fingerprint: dict[str, str], page_tokens: int
    ) -> None:
        self.root = parent / f"baton-v{files.VERSION}"
        self.size = size
        self.used = 0  # by all workers, when this one last looked
        self._fingerprint = fingerprint
        self._page_tokens = page_tokens
        self._family = Description(fingerprint, "", b"").key()[:8].hex()
        self._pages, self._prefixes = self.root / "pages", self.root / "prefixes"

    def prepare(self) -> None:
        with self._locked() as usage:
            self._count(usage, self._sweep(self.size))

    def name(self, salt: str, tokens: bytes) -> str:
        return self._name(Description(self._fingerprint, salt, tokens).key())

    def names(self) -> set[str]:
        """Of the prefixes that have this fingerprint."""
        try:
            listed = os.listdir(self._prefixes)
        except OSError:
            return set()
        return {name for name in listed if name.startswith(self._family) and _NAME.fullmatch(name)}

    def describe(self, name: str) -> Description:
        with self._reading(self._prefixes / name) as file:
            return files.read_description(file, bytes.fromhex(name.partition("-")[2]))

    def read(self, salt: str, tokens: bytes, first: int, pages: list[Data], slot: Data) -> None:
        """Fill the slot, and the pages from `first` on. A prefix that fails is deleted."""
        description = Description(self._fingerprint, salt, tokens)
        key, keys = description.key(), description.page_keys(self._page_tokens)
        path = self._prefixes / self._name(key)
        try:
            with self._reading(path) as file:
                files.read_into(file, key, slot)
                for page_key, page in zip(keys[first:], pages, strict=False):
                    with (self._pages / self._name(page_key)).open("rb") as page_file:
                        files.read_into(page_file, page_key, page)
        except BadFile:
            # Damage seldom stops at one file, and each further one would cost another miss.
            for page_key in keys[first:]:
                (self._pages / self._name(page_key)).unlink(missing_ok=True)
            raise

    def write(self, salt: str, tokens: bytes, pages: list[Data], slot: Data) -> bool:
        """Add the files that are missing, and renew the others. False if it can never fit."""
        description = Description(self._fingerprint, salt, tokens)
        keys = description.page_keys(self._page_tokens)
        wanted = [(self._pages, key, b"", page) for key, page in zip(keys, pages, strict=True)]
        wanted.append((self._prefixes, description.key(), description.encode(), slot))
        paths = [folder / self._name(key) for folder, key, _, _ in wanted]
        sizes = [files.HEADER.size + len(text) + sum(map(len, data)) for *_, text, data in wanted]
        if sum(sizes) > self.size:
            return False
        with self._locked() as usage:
            now = time.time_ns()
            dates = [now + 1] * len(pages) + [now]
            missing = [n for n, path in enumerate(paths) if not _redate(path, dates[n])]
            needed = sum(sizes[n] for n in missing)
            counted = os.pread(usage, _COUNT_BYTES, 0)
            used = int(counted) if counted.isdigit() else None
            if used is None or used + needed > self.size:
                used = self._sweep(int(self.size * AFTER_SWEEP) - needed, set(map(str, paths)))
            self._count(usage, used + needed)  # first, so that a kill leaves it too high
            for n in missing:
                self._add(paths[n], dates[n], *wanted[n][1:])
        return True

    def clear(self) -> None:
        """Delete all that has this fingerprint."""
        with self._locked() as usage:
            for folder in self._prefixes, self._pages:
                for path in folder.glob(f"{self._family}-*"):
                    path.unlink(missing_ok=True)
            self._count(usage, self._sweep(self.size))

    def _name(self, key: bytes) -> str:
        return f"{self._family}-{key.hex()}"

    def _add(self, path: Path, date: int, key: bytes, description: bytes, data: Data) -> None:
        partial = self.root / "partial"
        try:
            with open(partial, "wb", opener=_open_private) as file:
                files.write(file, key, description, data)
            os.utime(partial, ns=(date, date))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _sweep(self, target: int, spared: set[str] | None = None) -> int:
        """Delete the oldest files, of any fingerprint, down to `target` bytes. Returns the rest."""
        (self.root / "partial").unlink(missing_ok=True)
        found = []
        for folder in self._prefixes, self._pages:
            for entry in os.scandir(folder):
                with suppress(FileNotFoundError):
                    if _NAME.fullmatch(entry.name):
                        status = entry.stat()
                        found.append((status.st_mtime_ns, entry.path, status.st_size))
        used = sum(size for _, _, size in found)
        last = 0
        for date, path, size in sorted(found):
            # The pages that are dated with a deleted prefix are of use to no other.
            if used <= target and date > last + 1:
                break
            if path not in (spared or ()):
                Path(path).unlink(missing_ok=True)
                used, last = used - size, date
        return used

    def _count(self, usage: int, used: int) -> None:
        self.used = used
        os.pwrite(usage, b"%0*d" % (_COUNT_BYTES, used), 0)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """It makes the folder anew each time, in case it was deleted."""
        for folder in self.root, self._pages, self._prefixes:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if self.root.stat().st_uid != os.geteuid():
            raise PermissionError(f"{self.root} belongs to another user")
        self.root.chmod(0o700)
        usage = _open_private(str(self.root / "usage"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[BinaryIO]:
        """A bad file is deleted, or no write would ever replace it."""
        try:
            with path.open("rb") as file:
                yield file
        except (BadFile, FileNotFoundError):
            path.unlink(missing_ok=True)
            raise


def _redate(path: Path, date: int) -> bool:
    try:
        os.utime(path, ns=(date, date))
    except FileNotFoundError:
        return False
    return True


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
