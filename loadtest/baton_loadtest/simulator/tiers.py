"""Host memory and a disk under the production tiers' policy. A copy takes what its bytes need."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from baton.cache.disk import PATIENCE_S, DiskCache, Stored
from baton.cache.host import HostCache
from baton.cache.layout import CacheLayout
from baton.cache.tiers import Copy, Tiers
from baton.cache.tree import Checkpoint
from baton.protocol.messages import Tier, TierLoad
from baton.protocol.tokens import count
from baton.scheduler.scheduler import Scheduler
from baton_loadtest.options import WorkerModelOptions
from baton_loadtest.simulator.events import Clock

GIB = 2**30
COPY_S = 0.0005  # whatever the size


class _Channel:
    """Carries one copy after another."""

    def __init__(self, clock: Clock, gb_per_s: float) -> None:
        self.bytes_per_s = gb_per_s * 1e9
        self._clock = clock
        self._free_at = 0.0

    def carry(self, size: int, then: Callable[[], None]) -> float:
        """The seconds until it calls `then`."""
        self._free_at = max(self._free_at, self._clock.now) + COPY_S + size / self.bytes_per_s
        self._clock.at(self._free_at, then)
        return self._free_at - self._clock.now


class SimulatedDisk:
    """One folder for all workers. As in a real one, the prefix used longest ago goes first."""

    def __init__(self, layout: CacheLayout, options: WorkerModelOptions, clock: Clock) -> None:
        self.space = HostCache(layout, int(options.disk_cache_size * GIB))  # for its accounts only
        self.reads, self.writes = (_Channel(clock, options.disk_gb_per_s) for _ in range(2))
        self._by_use: OrderedDict[Checkpoint, None] = OrderedDict()
        self._watchers: list[DiskCache] = []

    def watch(self, cache: DiskCache) -> None:
        self._watchers.append(cache)
        for each in self._by_use:
            cache.found(str(each.id), each.salt, each.tokens())

    def lacks(self, stored: Stored) -> int:
        """In blocks."""
        match, length = self.space.tree.match(stored.salt, stored.tokens), count(stored.tokens)
        return 0 if match.resume == length else self.space.lacks(match, length)

    def keep(self, stored: Stored) -> None:
        space, salt, tokens = self.space, stored.salt, stored.tokens
        while self.lacks(stored) > space.blocks.free and self._by_use:
            oldest, _ = self._by_use.popitem(last=False)
            space.evict(oldest)
            for cache in self._watchers:
                cache.lost(str(oldest.id))
        match = space.tree.match(salt, tokens)
        if match.checkpoint and not self.lacks(stored):
            self._by_use.move_to_end(match.checkpoint)
        elif allocated := space.allocate(match, count(tokens), None):
            holding, _ = allocated
            checkpoint = space.tree.file(salt, tokens, holding.pages, holding.slot)
            space.release(holding)
            self._by_use[checkpoint] = None
            for cache in self._watchers:
                cache.found(str(checkpoint.id), salt, tokens)
        space.tree.events.clear()


class SimulatedTiers:
    """One worker's copier and drive. It calls `changed` whenever a copy has ended."""

    def __init__(
        self,
        scheduler: Scheduler,
        options: WorkerModelOptions,
        clock: Clock,
        disk: SimulatedDisk | None,
        compute_s: Callable[[int], float],
        changed: Callable[[], None],
    ) -> None:
        self._host = host = HostCache(
            scheduler.memory.layout, int(options.kv_offloading_size * GIB)
        )
        self._loads, self._saves = (_Channel(clock, options.host_gb_per_s) for _ in range(2))
        self._clock = clock
        self._disk = disk
        self._compute_s = compute_s
        self._changed = changed
        self._on_disk = DiskCache(host, self) if disk else None
        if disk and self._on_disk:
            disk.watch(self._on_disk)
        scheduler.tiers = self.tiers = Tiers(
            scheduler.memory, host, self, scheduler.is_settled, self._on_disk
        )

    def measure(self) -> dict[Tier, TierLoad]:
        loads: dict[Tier, TierLoad] = {
            "host": TierLoad(*self._host.size(), self.tiers.loaded_tokens, self._loads.bytes_per_s)
        }
        if (disk := self._disk) and self._on_disk:
            tokens = self._on_disk.loaded_tokens
            loads["disk"] = TierLoad(*disk.space.size(), tokens, disk.reads.bytes_per_s)
        return loads

    def save(self, copy: Copy, done: Callable[[], None]) -> None:
        self._carry(self._saves, len(copy.pages) + len(copy.slot_blocks), done)

    def load(self, copy: Copy, done: Callable[[], None]) -> None:
        self._carry(self._loads, len(copy.pages) + len(copy.slot_blocks), done)

    def pays(self, blocks: int, saving: int) -> bool:
        assert self._disk
        read_s = blocks * self._host.block_bytes / self._disk.reads.bytes_per_s
        return read_s <= PATIENCE_S + self._compute_s(saving)

    def read(
        self, stored: Stored, saving: int, done: Callable[[bool], None], late: Callable[[], None]
    ) -> None:
        assert self._disk
        blocks = len(stored.pages) + len(stored.slot)
        patience_s = PATIENCE_S + self._compute_s(saving)
        if self._carry(self._disk.reads, blocks, partial(done, True)) > patience_s:
            self._clock.at(self._clock.now + patience_s, self._end, late)

    def write(self, stored: Stored, done: Callable[[], None]) -> None:
        disk = self._disk
        assert disk

        def written() -> None:
            disk.keep(stored)
            done()

        self._carry(disk.writes, disk.lacks(stored), written)

    def clear(self, done: Callable[[bool], None]) -> None:
        raise NotImplementedError("No workload empties the cache.")

    def _carry(self, channel: _Channel, blocks: int, done: Callable[[], None]) -> float:
        return channel.carry(blocks * self._host.block_bytes, partial(self._end, done))

    def _end(self, done: Callable[[], None]) -> None:
        done()
        self._changed()
