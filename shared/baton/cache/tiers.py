"""What moves between the device and host memory, and when. It has no clock and copies nothing.

Each new checkpoint is saved at once, so evicting it from the device later takes no copy. A prefix
comes back one tier at a time and is filed in that tier's tree, where the scheduler finds it as it
finds any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from baton.cache.disk import DiskCache
from baton.cache.fetch import Fetch
from baton.cache.host import HostCache
from baton.cache.memory import Holding, Memory
from baton.cache.tree import Checkpoint, Match, PrefixTree
from baton.protocol.messages import Tier
from baton.protocol.tokens import count, cut

MIN_GAIN_TOKENS = 32  # fewer are computed sooner than a request can wait for a copy
MAX_PINNED_SAVES = 32


@dataclass(frozen=True, slots=True)
class Copy:
    pages: list[tuple[int, int]]  # (the device's page, the host's block)
    slot: int  # the device's, or 0
    slot_blocks: list[int]


class Copier(Protocol):
    """It calls `done` later, on the caller's thread."""

    def save(self, copy: Copy, done: Callable[[], None]) -> None: ...

    def load(self, copy: Copy, done: Callable[[], None]) -> None: ...


@dataclass(eq=False, slots=True)
class _Save:
    """Without its pin, it counts only if the checkpoint outlives the copy."""

    checkpoint: Checkpoint
    tokens: bytes
    pages: Sequence[int]
    pin: Holding | None


@dataclass(eq=False, slots=True)
class _Load:
    source: Checkpoint  # the host's
    tokens: bytes
    saving: int
    pin: Holding  # of the host's blocks
    holding: Holding  # on the device
    fetch: Fetch = field(default_factory=Fetch)


class Tiers:
    def __init__(
        self,
        memory: Memory,
        host: HostCache,
        copier: Copier,
        is_settled: Callable[[int], bool],
        disk: DiskCache | None = None,
    ) -> None:
        self.host = host
        self.disk = disk
        self.trees: dict[Tier, PrefixTree] = {"host": host.tree}
        if disk:
            self.trees["disk"] = disk.tree
        self.loaded_tokens = 0
        self._memory = memory
        self._copier = copier
        self._is_settled = is_settled
        self._saves: dict[int, _Save] = {}  # by checkpoint, oldest first
        self._saving = False
        self._loads: dict[int, _Load] = {}  # by the host's checkpoint
        self._arrived: list[_Load] = []
        memory.tree.on_filed = self._keep

    @property
    def holds_memory(self) -> bool:
        """Of the device's, which will come back without a step."""
        return bool(self._loads) or any(save.pin for save in self._saves.values())

    @property
    def has_unwritten(self) -> bool:
        return self.disk is not None and (bool(self._saves) or self.disk.has_unwritten)

    def advance(self) -> None:
        """Call it just before admitting, so that nothing evicts a prefix that has just arrived."""
        while self._arrived:
            self._file(self._arrived.pop(0))
        self._save_next()

    def look(self, salt: str, tokens: bytes) -> tuple[int, int]:
        """How far the tiers could resume these tokens, and how far they know them."""
        matches = [tree.match(salt, tokens) for tree in self.trees.values()]
        return max(each.resume for each in matches), max(each.shared for each in matches)

    def fetch(self, salt: str, tokens: bytes, room: int, spare: int) -> Fetch | None:
        """Bring the deepest prefix of `tokens` one tier nearer, if that is worth waiting for.

        On the device it takes `room` tokens until it has arrived, if `spare` pages then remain.
        """
        on_device, in_host = (t.match(salt, tokens) for t in (self._memory.tree, self.host.tree))
        if self.disk:
            on_disk = self.disk.match(salt, tokens)
            gain = on_disk.resume - max(on_device.resume, in_host.resume)
            if gain >= MIN_GAIN_TOKENS:
                if fetch := self.disk.read(on_disk, gain):
                    return fetch
                in_host = self.host.tree.match(salt, tokens)  # the attempt may have evicted it
        if in_host.resume - on_device.resume < MIN_GAIN_TOKENS:
            return None
        return self._load(cut(tokens, 0, in_host.resume), in_host, on_device, room, spare)

    def restore(
        self, salt: str, tokens: bytes, spare: Callable[[], int], then: Callable[[], None]
    ) -> None:
        """Call `then` once the device has as much of `tokens` as it is going to get."""

        def climb(tiers: int) -> None:
            if tiers and (fetch := self.fetch(salt, tokens, 0, spare())):
                fetch.then.append(partial(climb, tiers - 1))
            else:
                then()

        climb(len(self.trees))

    def credit(self, salt: str, tokens: bytes, on_device: Match, hints: Sequence[int]) -> None:
        """A hit on the device counts below too, or the most used prefixes would age out there."""
        in_host = self.host.tree.match(salt, tokens)
        self.host.tree.credit(in_host, hints)
        if self.disk and in_host.checkpoint:
            self.disk.keep(in_host.checkpoint)
        used = on_device.checkpoint
        if used and in_host.resume < on_device.resume and used.id in self._memory.tree.checkpoints:
            self._keep(used, used.tokens())

    def unpin(self) -> bool:
        """Let eviction have what is not saved yet. Says whether there was any."""
        pinned = [save for save in self._saves.values() if save.pin]
        for save in pinned:
            self._unpin(save)
        return bool(pinned)

    def clear(self, done: Callable[[bool], None]) -> None:
        """Forget everything. The caller has evicted all the device's checkpoints."""
        self.unpin()
        for load in self._loads.values():
            load.fetch.void = True
        for checkpoint in self.host.tree.deepest_first():
            self.host.evict(checkpoint)
        if self.disk:
            self.disk.clear(done)
        else:
            done(True)

    # Down.

    def _keep(self, checkpoint: Checkpoint, tokens: bytes) -> None:
        salt, memory = checkpoint.salt, self._memory
        if checkpoint.id in self._saves or self.host.tree.match(salt, tokens).resume == count(
            tokens
        ):
            return
        pages = memory.tree.match(salt, tokens).pages
        # In a full pool, the next admission would evict a reply's end before its copy had begun.
        pin = memory.pin(pages, checkpoint.slot) if len(self._saves) < MAX_PINNED_SAVES else None
        self._saves[checkpoint.id] = _Save(checkpoint, tokens, pages, pin)

    def _save_next(self) -> None:
        """One at a time, so that each finds in host memory the pages it shares with the last."""
        while self._saves and not self._saving:
            save = next(iter(self._saves.values()))
            if self._is_intact(save) and not self._is_settled(save.checkpoint.slot):
                return
            self._saving = self._is_intact(save) and self._begin(save)
            if not self._saving:
                self._drop(save)

    def _begin(self, save: _Save) -> bool:
        host, length = self.host, count(save.tokens)
        match = host.tree.match(save.checkpoint.salt, save.tokens)
        if match.resume == length:
            return False
        saving = None if self.disk else length - match.resume  # the disk has room for the least too
        if not (allocated := host.allocate(match, length, saving)):
            return False
        holding, held = allocated
        pages = list(zip(save.pages[held:], holding.pages[held:], strict=True))
        copy = Copy(pages, save.checkpoint.slot, host.slot_blocks(holding.slot))
        self._copier.save(copy, partial(self._saved, save, holding))
        return True

    def _saved(self, save: _Save, holding: Holding) -> None:
        if self._is_intact(save):
            salt = save.checkpoint.salt
            checkpoint = self.host.tree.file(salt, save.tokens, holding.pages, holding.slot)
            if self.disk:
                self.disk.keep(checkpoint)
        self.host.release(holding)
        self._drop(save)
        self._saving = False
        self._save_next()

    def _is_intact(self, save: _Save) -> bool:
        return save.pin is not None or save.checkpoint.id in self._memory.tree.checkpoints

    def _drop(self, save: _Save) -> None:
        self._unpin(save)
        del self._saves[save.checkpoint.id]

    def _unpin(self, save: _Save) -> None:
        if save.pin:
            self._memory.release(save.pin)
            save.pin = None

    # Up.

    def _load(
        self, prefix: bytes, in_host: Match, on_device: Match, room: int, spare: int
    ) -> Fetch | None:
        memory, source, length = self._memory, in_host.checkpoint, in_host.resume
        assert source
        if load := self._loads.get(source.id):
            return load.fetch
        held = min(on_device.shared, length) // memory.layout.page_tokens
        holding = memory.allocate(max(room, length), on_device.pages[:held], spare)
        if holding is None:
            return None
        pin = self.host.pin(in_host)
        load = _Load(source, prefix, length - on_device.resume, pin, holding)
        self._loads[source.id] = load
        pages = list(zip(holding.pages[held:], pin.pages[held:], strict=False))
        copy = Copy(pages, holding.slot, self.host.slot_blocks(pin.slot))
        self._copier.load(copy, partial(self._arrived.append, load))
        return load.fetch

    def _file(self, load: _Load) -> None:
        del self._loads[load.source.id]
        holding = load.holding
        if not load.fetch.void:
            self._memory.tree.file(load.source.salt, load.tokens, holding.pages, holding.slot)
            self.loaded_tokens += load.saving
        self._memory.release(holding)
        self.host.release(load.pin)
        load.fetch.end()
