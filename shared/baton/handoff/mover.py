"""The one thread that owns a rank's NIXL agents. It sleeps when no write is under way."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from baton.engine.pools import Pools
from baton.engine.rates import Rate
from baton.handoff.agent import Agent, TransferError
from baton.handoff.reslice import BATCH_BYTES, gather
from baton.handoff.write import Write, legs
from baton.inbox import Inbox
from baton.protocol.peers import Target

log = logging.getLogger(__name__)

MIN_POLL_S = 5e-5
MAX_POLL_S = 0.05
CLOSE_S = 5.0
TIMED_BYTES = 4 << 20  # a smaller write shows the link's latency, not its bandwidth
SLOW_BYTES_PER_S = {"cpu": 0.2e9, "cuda": 5e9}


class Mover:
    """Writes go out through one agent and come in through others.

    Destroying an agent is the one fence against a dead sender's bytes that are still in a socket.
    With the two apart, that disturbs none of this worker's own writes.
    """

    def __init__(self, pools: Pools, backend: str = "UCX") -> None:
        """Raises TransferError if NIXL cannot start."""
        self.rate = Rate()  # bytes
        self._pools = pools
        self._backend = backend
        self._calls = Inbox()
        self._writes: dict[int, Write] = {}
        # Bundles go to an agent one leg at a time, so that a frozen peer holds only one buffer.
        self._queued: dict[str, deque[Write]] = {}
        self._staged: dict[str, Tensor] = {}
        self._spare: list[Tensor] = []
        self._met: dict[str, Target] = {}
        self._contacted: set[str] = set()
        self._unwanted: set[str] = set()
        self._inbound: dict[str, Agent] = {}
        self._warned = False
        self._closing = False
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(started,), name="nixl", daemon=True)
        self._thread.start()
        started.result()

    def write(self, write: Write) -> None:
        for leg in legs(write, self._pools):
            self._calls.put(partial(self._enqueue if leg.bundle else self._start, leg))

    def forget(self, target: Target) -> None:
        """Drop the connection to a peer's agents, once no write needs it."""
        self._calls.put(partial(self._unwanted.update, [rank.agent for rank in target.ranks]))

    def open_inbound(self) -> Future[Target]:
        def create() -> None:
            try:
                agent = Agent(self._pools, self._backend)
            except Exception as error:
                future.set_exception(error)
            else:
                self._inbound[agent.target.agent] = agent
                future.set_result(agent.target)

        future: Future[Target] = Future()
        self._calls.put(create)
        return future

    def close_inbound(self, target: Target, closed: Callable[[], None]) -> None:
        def destroy() -> None:
            del self._inbound[target.agent]
            closed()

        self._calls.put(destroy)

    def close(self) -> None:
        """An agent that is left to the interpreter's exit crashes the process."""
        self._closing = True
        self._calls.put(lambda: None)  # to wake it
        self._thread.join(CLOSE_S)

    def _run(self, started: Future[None]) -> None:
        try:
            if self._pools.pages.is_cuda:
                torch.cuda.set_device(self._pools.pages.device)
            self._outbound = Agent(self._pools, self._backend, only_sends=True)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while not self._closing:
            if call := self._calls.take(self._patience()):
                call()
            for handle in list(self._writes):
                self._check(handle, self._outbound.poll)
            self._start_queued()
            self._drop_unwanted()
        for handle in self._writes:
            with suppress(TransferError):
                self._outbound.release(handle)
        del self._outbound
        self._inbound.clear()

    def _patience(self) -> float | None:
        """Poll a new write often, and one that is stuck on a frozen peer seldom."""
        if not self._writes:
            return None
        age = time.monotonic() - max(write.started for write in self._writes.values())
        return min(max(age / 20, MIN_POLL_S), MAX_POLL_S)

    def _enqueue(self, write: Write) -> None:
        self._queued.setdefault(write.target.agent, deque()).append(write)

    def _start_queued(self) -> None:
        for agent, waiting in list(self._queued.items()):
            while waiting and agent not in self._staged:
                self._start(waiting.popleft())
            if not waiting:
                del self._queued[agent]

    def _start(self, write: Write) -> None:
        self._unwanted.discard(write.target.agent)
        try:
            if write.target.agent not in self._met:
                self._outbound.meet(write.target)
                self._met[write.target.agent] = write.target
            handle = self._prepare(write)
        except TransferError as error:
            self._unwanted.add(write.target.agent)
            self._end(write, str(error))
            return
        write.started = time.monotonic()
        self._writes[handle] = write
        self._check(handle, self._outbound.post)

    def _prepare(self, write: Write) -> int:
        target, pools = write.target, self._pools
        if write.bundle is None:
            return self._outbound.prepare(target, write.pages, write.slots)
        size = max(BATCH_BYTES, pools.pages.shape[1], pools.slots.shape[1])
        staging = self._spare.pop() if self._spare else self._outbound.make_staging(size)
        self._staged[target.agent] = staging
        own, theirs = map(list, zip(*write.pages or write.slots, strict=True))
        gather(pools.pages if write.pages else pools.slots, own, write.bundle, staging)
        address = target.pages_address if write.pages else target.slots_address
        return self._outbound.prepare_bundles(staging, write.bundle, target, address, theirs)

    def _end(self, write: Write, error: str | None) -> None:
        if write.bundle and write.target.agent in self._staged:
            self._spare.append(self._staged.pop(write.target.agent))
        write.ended(error)

    def _check(self, handle: int, landed: Callable[[int], bool]) -> None:
        write, failure = self._writes[handle], None
        try:
            if not landed(handle):
                return
            self._time(write)
        except TransferError as error:
            failure = str(error)
            self._unwanted.add(write.target.agent)
        del self._writes[handle]
        with suppress(TransferError):
            self._outbound.release(handle)
        self._end(write, failure)

    def _time(self, write: Write) -> None:
        size = len(write.pages) * self._pools.pages.shape[1]
        size += len(write.slots) * self._pools.slots.shape[1]
        if write.bundle:
            size = len(write.pages or write.slots) * write.bundle.size
        if write.target.agent not in self._contacted:
            self._contacted.add(write.target.agent)  # the first write also sets up the connection
            return
        seconds = time.monotonic() - write.started
        self.rate.add(size, seconds)
        slow = SLOW_BYTES_PER_S[self._pools.pages.device.type]
        if size >= TIMED_BYTES and self.rate.per_second < slow and not self._warned:
            self._warned = True
            log.warning(
                "Handoffs move only %.2f GB/s, so they likely go over TCP or through host memory. "
                "Within a machine, CUDA IPC needs each worker to see the other's GPU. Between "
                "machines, check RDMA with `baton doctor`. UCX_PROTO_INFO=y shows UCX's transport.",
                self.rate.per_second / 1e9,
            )

    def _drop_unwanted(self) -> None:
        for name in self._unwanted - {write.target.agent for write in self._writes.values()}:
            self._unwanted.remove(name)
            self._contacted.discard(name)
            if target := self._met.pop(name, None):
                with suppress(TransferError):
                    self._outbound.forget(target)
