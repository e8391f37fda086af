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

import torch
import torch.distributed as dist
from msgspec import msgpack

from baton.errors import SetupError
from baton.parallel.messages import Answer, Command
from baton.parallel.rank import Rank

log = logging.getLogger(__name__)


class Follower:
    """One thread at a time may tell or ask. Futures are resolved on a thread of its own."""

    def __init__(self, index: int, store: int) -> None:
        self.index = index
        near, far = socket.socketpair()
        with far:
            descriptors = far.fileno(), store
            command = [sys.executable, "-P", "-m", "baton.parallel.follower"]
            self.process = subprocess.Popen(
                [*command, *map(str, descriptors)], stdin=subprocess.PIPE, pass_fds=descriptors
            )
        self._channel = Connection(near.detach())
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[Future[Any], Any]] = {}
        self._dismissed = False
        threading.Thread(target=self._listen, name=f"rank-{index}", daemon=True).start()

    def tell(self, command: Command, number: int = 0) -> None:
        self._channel.send_bytes(msgpack.encode((number, command)))

    def ask(self, command: Command, answer: Any = None) -> Future[Any]:
        """`answer` is the type of the result."""
        number, future = next(self._numbers), Future[Any]()
        self._asked[number] = future, answer
        self.tell(command, number)
        return future

    def dismiss(self) -> None:
        self._dismissed = True
        with self.process:
            self.process.kill()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                answer = msgpack.decode(self._channel.recv_bytes(), type=Answer)
                future, kind = self._asked.pop(answer.number)
                if answer.refusal:
                    future.set_exception(SetupError(answer.refusal))
                else:
                    future.set_result(msgpack.decode(answer.value, type=kind))
        if not self._dismissed:
            # The engine's thread may be inside a collective that will never end.
            log.error("Rank %d has died, and the worker ends with it", self.index)
            os._exit(1)


class Crew:
    """Of a worker with one rank it is empty, and starts nothing."""

    def __init__(self, degree: int = 1) -> None:
        self.rank = Rank(0, degree)
        # Ranks find each other through a file that has no name, so that none is left behind.
        self._store = tempfile.TemporaryFile() if degree > 1 else None  # noqa: SIM115
        store = self._store.fileno() if self._store else -1
        self.followers = [Follower(index, store) for index in range(1, degree)]

    def ask(self, command: Command, answer: Any = None) -> list[Future[Any]]:
        return [follower.ask(command, answer) for follower in self.followers]

    def tell(self, command: Command) -> None:
        for follower in self.followers:
            follower.tell(command)

    def join(self, backend: str, device: torch.device) -> None:
        assert self._store
        join_group(backend, self.rank, device, self._store.fileno())

    def close(self) -> None:
        if self._store is None:
            return
        if dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()  # NCCL's waits for the other ranks, and for every graph
        for follower in self.followers:
            follower.dismiss()
        self._store.close()
        self._store = None


def join_group(backend: str, rank: Rank, device: torch.device, store: int) -> None:
    # Both would listen on a public interface, and neither checks who connects.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        backend,
        store=dist.FileStore(f"/proc/self/fd/{store}", rank.degree),
        rank=rank.index,
        world_size=rank.degree,
        device_id=device if backend == "nccl" else None,
    )
