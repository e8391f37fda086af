"""The disk tier's policy: what to write next, and what to read back into host memory.

The files are the truth, since other workers and the operator change them too. This keeps only a
list of what was last seen there, and an entry that proves wrong is a miss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.cache.fetch import Fetch
from baton.cache.host import HostCache
from baton.cache.ledger import Ledger
from baton.cache.memory import Holding
from baton.cache.tree import Checkpoint, Match, PrefixTree
from baton.protocol.tokens import cut

PATIENCE_S = 0.5  # a request waits for a read this much longer than computing would take


@dataclass(frozen=True, slots=True)
class Stored:
    """A prefix on disk, and the host's blocks for its slot and for its pages from `first` on."""

    salt: str
    tokens: bytes
    first: int
    pages: list[int]
    slot: list[int]


class Drive(Protocol):
    """It calls back later, on the caller's thread. It tells the cache what is `found` or `lost`."""

    def pays(self, blocks: int, saving: int) -> bool:
        """Whether to read so much rather than compute `saving` tokens."""

    def read(
        self, stored: Stored, saving: int, done: Callable[[bool], None], late: Callable[[], None]
    ) -> None:
        """`late` may come before `done`, and says that the wait no longer pays."""

    def write(self, stored: Stored, done: Callable[[], None]) -> None: ...

    def clear(self, done: Callable[[bool], None]) -> None: ...


class DiskCache:
    def __init__(self, host: HostCache, drive: Drive) -> None:
        self.tree = PrefixTree(host.layout, Ledger(0), Ledger(0))  # of tokens, with no memory
        self.loaded_tokens = 0
        self._host = host
        self._drive = drive
        self._names: dict[str, Checkpoint] = {}
        self._unwritten: set[Checkpoint] = set()  # of the host's
        self._writing = False
        self._reads: dict[int, Fetch] = {}  # by checkpoint
        self._clearing = 0

    @property
    def has_unwritten(self) -> bool:
        return self._writing

    def found(self, name: str, salt: str, tokens: bytes) -> None:
        self._names[name] = self.tree.file(salt, tokens, (), 0)

    def lost(self, name: str) -> None:
        if checkpoint := self._names.pop(name, None):
            self.tree.evict(checkpoint)

    def keep(self, checkpoint: Checkpoint) -> None:
        """Write one of the host's checkpoints. If the disk has it, that only renews its files."""
        self._unwritten.add(checkpoint)
        if len(self._unwritten) > 2 * len(self._host.tree.checkpoints):
            self._forget_evicted()
        self._write_next()

    def match(self, salt: str, tokens: bytes) -> Match:
        """Nothing while a read is late, since another would queue behind it."""
        if self._clearing or any(fetch.over for fetch in self._reads.values()):
            return Match()
        return self.tree.match(salt, tokens)

    def read(self, match: Match, saving: int) -> Fetch | None:
        """Bring a match into host memory, if that pays. Returns what to wait for, if anything."""
        host, checkpoint = self._host, match.checkpoint
        assert checkpoint
        if fetch := self._reads.get(checkpoint.id):
            return fetch
        salt, tokens = checkpoint.salt, checkpoint.tokens()
        prefix = cut(tokens, 0, match.resume)
        in_host = host.tree.match(salt, prefix)
        if not self._drive.pays(host.lacks(in_host, match.resume), saving):
            return None
        if not (allocated := host.allocate(in_host, match.resume, None)):
            return next(reversed(self._reads.values()), None)  # their blocks come free in time
        holding, held = allocated
        fetch = self._reads[checkpoint.id] = Fetch()

        def done(ok: bool) -> None:
            del self._reads[checkpoint.id]
            if ok and not fetch.void:
                host.tree.file(salt, prefix, holding.pages, holding.slot)
                self.loaded_tokens += saving
            host.release(holding)
            fetch.end()

        self._drive.read(self._stored(salt, tokens, holding, held), saving, done, fetch.end)
        return fetch

    def clear(self, done: Callable[[bool], None]) -> None:
        def cleared(ok: bool) -> None:
            self._clearing -= 1
            done(ok)

        self._clearing += 1
        self._unwritten.clear()
        for fetch in self._reads.values():
            fetch.void = True
        self._drive.clear(cleared)

    def _write_next(self) -> None:
        """One at a time, and the best first: a slow disk keeps those, and pins little memory."""
        if self._writing:
            return
        self._forget_evicted()
        if not self._unwritten:
            return
        best = max(self._unwritten, key=lambda each: (each.retention, each.id))
        self._unwritten.remove(best)
        tokens = best.tokens()
        pin = self._host.pin(self._host.tree.match(best.salt, tokens))
        self._writing = True
        self._drive.write(self._stored(best.salt, tokens, pin, 0), partial(self._written, pin))

    def _written(self, pin: Holding) -> None:
        self._host.release(pin)
        self._writing = False
        self._write_next()

    def _forget_evicted(self) -> None:
        kept = self._host.tree.checkpoints
        self._unwritten = {each for each in self._unwritten if each.id in kept}

    def _stored(self, salt: str, tokens: bytes, holding: Holding, first: int) -> Stored:
        slot = self._host.slot_blocks(holding.slot)
        return Stored(salt, tokens, first, holding.pages[first:].tolist(), slot)
