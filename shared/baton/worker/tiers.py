"""Gives a worker's scheduler its tiers: host memory on every rank, and perhaps a folder."""

import errno
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from baton.cache.host import HostCache
from baton.cache.tiers import Copy, Tiers
from baton.cache.tree import Match
from baton.engine.loop import Engine
from baton.engine.rates import Rate
from baton.errors import SetupError
from baton.handoff.write import after_all
from baton.offload.blocks import Blocks
from baton.offload.copier import RankCopier
from baton.offload.drive import FolderDrive
from baton.offload.folder import Folder
from baton.offload.sizing import GIB, Claim, free_memory, host_bytes, may_take_unasked
from baton.options import WorkerOptions
from baton.protocol.messages import Tier, TierLoad
from baton.worker.hardware import Hardware
from baton.worker.ranks import messages
from baton.worker.ranks.group import RankGroup

log = logging.getLogger(__name__)

SCAN_WAIT_S = 30.0  # for the list of what the disk has. A worker then serves while it reads on


class Offloader:
    """The copiers of all a worker's ranks, as if they were one."""

    def __init__(
        self,
        engine: Engine,
        group: RankGroup,
        options: WorkerOptions,
        pairing: dict[str, str],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._group = group
        self._post = post
        self._rate = Rate()  # of loads, in bytes
        scheduler, pools, degree = engine.scheduler, engine.runner.pools, group.rank.degree
        shards = map(pools.layout.shard, pools.rank.all())
        pages, slots = len(pools.pages), len(pools.slots)
        pool_bytes = sum(pages * own.page_bytes + slots * own.slot_bytes for own in shards)
        claim = _claim(pools.pages.device, degree)
        size = host_bytes(options.kv_offloading_size, free_memory(), claim, pool_bytes)
        self._host = host = HostCache(pools.layout, size, pools.rank)
        if (least := host.lacks(Match(), 1) * host.block_bytes) > size:
            raise SetupError(
                f"The host tier has {size / GIB:.3g} GiB, and this model's shortest prefix takes "
                f"{least / GIB:.3g}: raise --kv-offloading-size."
            )
        start, widths = time.monotonic(), host.rank_block_bytes
        # Its own first, so that a refusal leaves nothing open.
        self._own = RankCopier(pools, host.blocks.total, widths[0])
        others = group.call(messages.OpenBlocks(host.blocks.total, widths), int)
        descriptors = [each.result() for each in others]
        seconds = time.monotonic() - start
        log.info("Took %.3g GiB of host memory for prefixes in %.1f s", size / GIB, seconds)
        self._drive = None
        if options.disk_cache_dir:
            ranks = [self._own.blocks]
            for follower, descriptor in zip(group.followers, descriptors, strict=True):
                pid = follower.process.pid
                ranks.append(Blocks.of_process(pid, descriptor, widths[follower.index]))
            # A file has each rank's share in turn, so it fits one arrangement only.
            fingerprint = pairing | {"ranks": str(pools.arrangement)}
            folder = _open_folder(options, fingerprint, pools.layout.page_tokens)
            self._drive = FolderDrive(folder, host, ranks, engine.rates.prefill.seconds, post)
            self._drive.scanned.wait(SCAN_WAIT_S)
        disk = self._drive.cache if self._drive else None
        self.tiers = scheduler.tiers = Tiers(
            scheduler.memory, host, self, scheduler.is_settled, disk
        )

    def save(self, copy: Copy, done: Callable[[], None]) -> None:
        self._copy(copy, False, done)

    def load(self, copy: Copy, done: Callable[[], None]) -> None:
        self._copy(copy, True, done)

    def measure(self) -> dict[Tier, TierLoad]:
        loads: dict[Tier, TierLoad] = {
            "host": TierLoad(*self._host.size(), self.tiers.loaded_tokens, self._rate.per_second)
        }
        if drive := self._drive:
            folder, tokens = drive.folder, drive.cache.loaded_tokens
            loads["disk"] = TierLoad(
                folder.size, folder.used, tokens, drive.rate.per_second, drive.errors
            )
        return loads

    def close(self) -> None:
        if self._drive:
            self._drive.close()
        self._own.close()

    def _copy(self, copy: Copy, loads: bool, done: Callable[[], None]) -> None:
        ended = after_all(self._group.rank.degree, lambda _: self._post(done))

        def own_ended(seconds: float) -> None:
            if loads:
                size = (len(copy.pages) + len(copy.slot_blocks)) * self._host.block_bytes
                self._post(partial(self._rate.add, size, seconds))
            ended(None)

        for future in self._group.call(messages.CopyBlocks(copy, loads)):
            future.add_done_callback(lambda _: ended(None))
        self._own.copy(copy, loads, own_ended)


def open_tiers(
    engine: Engine,
    group: RankGroup,
    options: WorkerOptions,
    pairing: dict[str, str],
    post: Callable[[Callable[[], None]], None],
) -> Offloader | None:
    """Those that the flags ask for. Without a flag, host memory on a GPU, if it can be had."""
    start = partial(Offloader, engine, group, options, pairing, post)
    if options.offloads:
        return start()
    suits = engine.runner.device.type == "cuda" and engine.scheduler.memory.caching
    if suits and options.kv_offloading_size is None and may_take_unasked(free_memory()):
        try:
            return start()
        except SetupError as error:
            log.warning("Prefixes will stay on the GPU only. %s", error)
    return None


def _claim(device: torch.device, degree: int) -> Claim:
    if device.type != "cuda":
        return Claim(0.5, 0.5)  # as one of a prefill and a decode worker
    held = degree * torch.cuda.memory_reserved(device) / torch.cuda.mem_get_info(device)[1]
    visible = torch.cuda.device_count()
    return Claim(held / max(visible, Hardware().gpus()), held / visible)


def _open_folder(options: WorkerOptions, fingerprint: dict[str, str], page_tokens: int) -> Folder:
    assert options.disk_cache_dir
    parent, size = Path(options.disk_cache_dir).expanduser(), int(options.disk_cache_size * GIB)
    folder = Folder(parent, size, fingerprint, page_tokens)
    try:
        folder.prepare()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass, and costs only misses
            raise SetupError(f"--disk-cache-dir {parent} cannot be used: {error}.") from None
        log.warning("The disk of --disk-cache-dir %s is full", parent)
    return folder
