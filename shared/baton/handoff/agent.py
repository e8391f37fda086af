"""A NIXL agent with a worker's pools registered. One thread at a time may use it."""

import importlib.util
import uuid
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.pools import Pools
from baton.handoff.bundles import Bundle
from baton.protocol.peers import Target

# How long NIXL's progress thread sleeps. Its Python wrapper sets 0, which spins on a whole core.
# LIBFABRIC never wakes it early. UCX does on events, though not every transport has them, and
# there a poll in each millisecond would take a thirtieth of a core from an idle worker.
PROGRESS_DELAY_US = 1000
UCX_DELAY_US = 10_000
# For a UCX agent that only sends: polling a write makes its progress, so the thread can rest.
SENDER_DELAY_US = 100_000

_ADVICE = {
    "UCX": "check UCX_TLS and UCX_NET_DEVICES, with UCX_LOG_LEVEL=debug",
    "LIBFABRIC": "check that libfabric and hwloc are installed, with NIXL_LOG_LEVEL=debug",
}

Run = tuple[int, int, int]  # the first own id, the peer's first, and how many
Extent = tuple[int, int, int]  # address, size and device


class TransferError(Exception):
    """NIXL refused, or lost the peer."""


def nixl_available() -> bool:
    return importlib.util.find_spec("nixl") is not None


def start_agent(name: str, backend: str, delay_us: int = PROGRESS_DELAY_US) -> Any:
    """NIXL's own agent. The error's text says what to check."""
    if not nixl_available():
        raise TransferError("NIXL is not installed (it exists for Linux only): install it")
    try:
        import nixl._bindings as nixl

        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = delay_us
        agent = nixl.nixlAgent(name, config)
        agent.createBackend(backend, {})
    except Exception as error:  # NIXL's errors have no common base
        raise TransferError(
            f"NIXL's {backend} backend does not start ({error}): {_ADVICE[backend]}"
        ) from error
    return agent


def backend_objection(backend: str) -> str | None:
    try:
        start_agent(uuid.uuid4().hex, backend)
    except TransferError as error:
        return str(error)
    return None


def adjacent_runs(pairs: list[tuple[int, int]]) -> list[Run]:
    """Join ids that are neighbours on both sides, since NIXL takes its time by the piece."""
    runs: list[Run] = []
    for own, theirs in pairs:
        if runs and own - runs[-1][0] == theirs - runs[-1][1] == runs[-1][2]:
            runs[-1] = *runs[-1][:2], runs[-1][2] + 1
        else:
            runs.append((own, theirs, 1))
    return runs


class Agent:
    def __init__(self, pools: Pools, backend: str = "UCX", only_sends: bool = False) -> None:
        # Never the same name twice: removing and re-adding a peer under one name leaks.
        name = uuid.uuid4().hex
        delay = PROGRESS_DELAY_US
        if backend == "UCX":
            delay = SENDER_DELAY_US if only_sends else UCX_DELAY_US
        self._agent = start_agent(name, backend, delay)
        import nixl._bindings as nixl

        self._nixl = nixl
        self._pools = pools
        self._errors = tuple(error for name, error in vars(nixl).items() if name.endswith("Error"))
        self._gpu = gpu = pools.pages.device.index
        regions = [
            (pool.data_ptr(), pool.numel(), gpu or 0, "")
            for pool in (pools.pages, pools.slots)
            if pool.numel()
        ]
        try:
            self._call(self._agent.registerMem, nixl.nixlRegDList(self._segment(gpu), regions), [])
        except TransferError as error:
            raise TransferError(
                f"NIXL cannot register the pools ({error}): see `ulimit -l`, and {_ADVICE[backend]}"
            ) from error
        addresses = pools.pages.data_ptr(), pools.slots.data_ptr()
        heads = pools.arrangement[pools.rank.index]
        self.target = Target(name, self._agent.getLocalMD(), gpu, *addresses, heads=heads)

    def meet(self, target: Target) -> None:
        self._call(self._agent.loadRemoteMD, target.metadata)

    def forget(self, target: Target) -> None:
        self._call(self._agent.invalidateRemoteMD, target.agent)

    def prepare(
        self, target: Target, pages: list[tuple[int, int]], slots: list[tuple[int, int]]
    ) -> int:
        """A handle for writing each (own, peer's) page and slot. It has to be released."""
        runs = adjacent_runs(pages), adjacent_runs(slots)
        own, theirs = self._pieces(self.target, 0, *runs), self._pieces(target, 1, *runs)
        return self._request(target, own, theirs)

    def make_staging(self, size: int) -> Tensor:
        """A buffer that `prepare_bundles` can send from. It must live as long as the agent."""
        try:
            staging = self._pools.pages.new_empty(size)
        except torch.OutOfMemoryError as error:
            raise TransferError("the GPU has no room to gather a bundle in") from error
        region = [(staging.data_ptr(), size, self._gpu or 0, "")]
        regions = self._nixl.nixlRegDList(self._segment(self._gpu), region)
        self._call(self._agent.registerMem, regions, [])
        return staging

    def prepare_bundles(
        self, staging: Tensor, bundle: Bundle, target: Target, pool: int, ids: list[int]
    ) -> int:
        """As `prepare`, for one bundle into each of those rows of the pool at that address."""
        size = bundle.size
        own = [(staging.data_ptr() + n * size, size, self._gpu or 0) for n in range(len(ids))]
        theirs = [(pool + id * bundle.stride + bundle.offset, size, target.gpu or 0) for id in ids]
        return self._request(target, own, theirs)

    def post(self, handle: int) -> bool:
        """Start the write, and say whether it has landed already."""
        return self._landed(self._call(self._agent.postXferReq, handle))

    def poll(self, handle: int) -> bool:
        return self._landed(self._call(self._agent.getXferStatus, handle))

    def release(self, handle: int) -> None:
        self._call(self._agent.releaseXferReq, handle)

    def _request(self, target: Target, own: list[Extent], theirs: list[Extent]) -> int:
        local, remote = (
            self._nixl.nixlXferDList(self._segment(side.gpu), np.array(pieces, np.uint64))
            for side, pieces in ((self.target, own), (target, theirs))
        )
        write = self._nixl.NIXL_WRITE
        return int(self._call(self._agent.createXferReq, write, local, remote, target.agent))

    def _pieces(self, side: Target, end: int, pages: list[Run], slots: list[Run]) -> list[Extent]:
        pools = (
            (side.pages_address, self._pools.pages.shape[1], pages),
            (side.slots_address, self._pools.slots.shape[1], slots),
        )
        return [
            (address + run[end] * size, run[2] * size, side.gpu or 0)
            for address, size, runs in pools
            for run in runs
        ]

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _landed(self, status: Any) -> bool:
        if status not in (self._nixl.NIXL_SUCCESS, self._nixl.NIXL_IN_PROG):
            raise TransferError(str(status))
        return bool(status == self._nixl.NIXL_SUCCESS)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (*self._errors, RuntimeError) as error:
            raise TransferError(f"{type(error).__name__}: {error}") from error
