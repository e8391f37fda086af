"""The first rank's hold on the processes of the others. If one ends, the whole worker does."""

import itertools
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from baton.engine.build import Builder, Loaded
from baton.engine.devices import choose_devices, choose_kernels
from baton.engine.fit import Fit, memory_before_loading
from baton.engine.loop import Engine
from baton.engine.pools import Pools
from baton.errors import SetupError
from baton.handoff.agent import TransferError
from baton.handoff.mover import Mover
from baton.loading.download import resolve_checked
from baton.loading.source import ModelSource
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.parallel.collectives import join_group, leave_group
from baton.parallel.rank import Rank
from baton.worker.ranks.messages import Allocate, Command, Join, LoadModel, Result, StartMover

log = logging.getLogger(__name__)


class Follower:
    """One thread at a time may tell or call. Futures are resolved on a thread of its own."""

    def __init__(self, index: int, store: int) -> None:
        self.index = index
        near, far = socket.socketpair()
        with far:
            descriptors = far.fileno(), store
            command = [sys.executable, "-P", "-m", "baton.worker.ranks.follower"]
            self.process = subprocess.Popen(
                [*command, *map(str, descriptors)], stdin=subprocess.PIPE, pass_fds=descriptors
            )
        self._channel = Connection(near.detach())
        self._numbers = itertools.count(1)
        self._pending: dict[int, tuple[Future[Any], Any]] = {}
        self._dismissed = False
        threading.Thread(target=self._listen, name=f"rank-{index}", daemon=True).start()

    def tell(self, command: Command, number: int = 0) -> None:
        self._channel.send_bytes(msgpack.encode((number, command)))

    def call(self, command: Command, result: Any = None) -> Future[Any]:
        """`result` is the type of the future's value."""
        number, future = next(self._numbers), Future[Any]()
        self._pending[number] = future, result
        self.tell(command, number)
        return future

    def dismiss(self) -> None:
        self._dismissed = True
        with self.process:
            self.process.kill()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                result = msgpack.decode(self._channel.recv_bytes(), type=Result)
                future, kind = self._pending.pop(result.number)
                if result.refusal:
                    future.set_exception(SetupError(result.refusal))
                else:
                    future.set_result(msgpack.decode(result.value, type=kind))
        if not self._dismissed:
            # The engine's thread may be inside a collective that will never end.
            log.error("Rank %d has died, and the worker ends with it", self.index)
            os._exit(1)


class RankGroup:
    """Making it starts the followers' processes. A worker of one rank has none."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._devices = choose_devices(options)
        choose_kernels(self._devices[0])  # to miss them before the download
        self.mover: Mover | None = None  # this rank's, once every rank has one
        self.weight_bytes = 0  # of all the ranks, once they have loaded
        self.rank = Rank(0, degree := len(self._devices), options.shares())
        # Ranks find each other through a file that has no name, so that none is left behind.
        self._store = tempfile.TemporaryFile() if degree > 1 else None  # noqa: SIM115
        store = self._store.fileno() if self._store else -1
        self.followers = [Follower(index, store) for index in range(1, degree)]

    def fetch(self, model: ModelOptions) -> ModelSource:
        """Downloads the model, unless it cannot fit."""
        return resolve_checked(model, lambda source: self._fit(source).require())

    def _fit(self, source: ModelSource) -> Fit:
        return Fit(source, self._options, *memory_before_loading(self._devices, self.rank))

    def start_engine(self, source: ModelSource, worker: WorkerOptions | None = None) -> Engine:
        """With `worker`, the followers also pick the ports and cores nearest their devices."""
        if self._devices[0].type == "cuda":
            fit = self._fit(source)
            fit.require()
            self._options = fit.with_defaults()
        builder = Builder(source, self._options, self.rank)
        same_files = replace(source.options, model=str(source.folder), revision=None)
        loading = []
        for follower in self.followers:
            own = replace(self._options, device=str(self._devices[follower.index]))
            rank = self.rank.all()[follower.index]
            loading.append(follower.call(LoadModel(rank, same_files, own, worker), Loaded))
        sizes = builder.load(each.result() for each in loading)
        self.weight_bytes = builder.weight_bytes
        engine = builder.allocate_leader(sizes, self.tell)
        for allocated in self.call(Allocate(sizes)):
            allocated.result()
        # NCCL takes only ranks that each have a GPU to themselves.
        backend = "nccl" if len(set(self._devices)) == len(self._devices) else "gloo"
        joining = self.call(Join(backend))
        if self._store:
            join_group(backend, self.rank, builder.device, self._store.fileno())
        builder.warm_up(engine.runner)
        for joined in joining:
            joined.result()
        return engine

    def start_movers(self, pools: Pools, backend: str) -> str | None:
        """Starts NIXL on every rank, or says why it does not start."""
        others = self.call(StartMover(backend), str | None)
        try:
            mover = Mover(pools, backend)
        except TransferError as error:
            return str(error)
        if objections := [objection for each in others if (objection := each.result())]:
            mover.close()
            return str(objections[0])
        self.mover = mover
        return None

    def call(self, command: Command, result: Any = None) -> list[Future[Any]]:
        return [follower.call(command, result) for follower in self.followers]

    def tell(self, command: Command) -> None:
        for follower in self.followers:
            follower.tell(command)

    def close(self) -> None:
        if self._store is None:
            return
        leave_group()
        for follower in self.followers:
            follower.dismiss()
        self._store.close()
        self._store = None
