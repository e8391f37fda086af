"""What routers and workers say about LoRA adapters. Only workers read an adapter's files.

The names come from the workers' flags, and from changes made through any router. Routers and
workers each keep the latest change to every name and pass it on, so no store is needed.
"""

from collections.abc import Iterable

from msgspec import Struct

_MARK = "\x01"


class Adapter(Struct, frozen=True):
    """One version of a name."""

    name: str
    path: str  # a folder, or a Hub id
    digest: str  # of its content
    revision: str | None = None  # the commit on the Hub


class Change(Struct, frozen=True):
    """A name was loaded or unloaded while serving."""

    name: str
    serial: int  # the highest wins
    adapter: Adapter | None
    overrides: str  # the digest that the flags gave the name then. Other flags outrank the change

    @property
    def order(self) -> tuple[int, str, str]:
        """Two routers may pick one serial, and all must agree on the winner."""
        return self.serial, self.adapter.digest if self.adapter else "", self.overrides


class ReadAdapter(Struct, tag=True):
    """Load whatever is at a path now. The answer is the `reading` of a report."""

    id: int
    name: str
    path: str


class KeepAdapters(Struct, tag=True):
    """Replaces this router's last one. A worker holds what any of its routers wants."""

    changes: list[Change]
    wanted: list[Adapter]  # with older versions that streams still use


class Reading(Struct, frozen=True):
    id: int
    result: Adapter | str  # or why it cannot be served


class AdapterReport(Struct, frozen=True):
    """From a worker with --enable-lora, to a router that joins and whenever it changes."""

    started: float  # by its clock. Where workers' flags differ, the newest worker's count
    flagged: list[Adapter]
    changes: list[Change]
    held: list[str]  # digests
    failures: dict[str, str]  # by digest, why a wanted one is not held
    reading: Reading | None = None  # the last that this router asked for


def merge(known: dict[str, Change], changes: Iterable[Change]) -> None:
    for change in changes:
        if change.name not in known or change.order > known[change.name].order:
            known[change.name] = change


def namespace(digest: str, salt: str) -> str:
    """The salt under which an adapter's cache entries go. No other pair gives the same."""
    return f"{_MARK}{digest}:{salt}" if digest or salt.startswith(_MARK) else salt


def digest_in(salt: str) -> str:
    """Of the adapter whose namespace this is."""
    return salt[1:].partition(":")[0] if salt.startswith(_MARK) else ""
