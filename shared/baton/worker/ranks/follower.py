"""The process of a rank other than the first. It decides nothing, and does as it is told."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from msgspec import Raw, msgpack

from baton.engine.build import Builder, Loaded
from baton.engine.rank_runner import RankRunner, RunStep
from baton.errors import SetupError
from baton.handoff.agent import TransferError
from baton.handoff.mover import Mover
from baton.handoff.reslice import scatter
from baton.handoff.write import Write
from baton.lifeline import die_with_parent
from baton.loading.source import resolve
from baton.offload.copier import RankCopier
from baton.parallel.collectives import join_group
from baton.worker.checksum import head_digests
from baton.worker.hardware import Hardware
from baton.worker.locality import bind_to_device
from baton.worker.main import SWITCH_INTERVAL_S
from baton.worker.ranks import messages


class CommandLoop:
    _runner: RankRunner
    _mover: Mover
    _copier: RankCopier

    def __init__(self, channel: Connection, store: int) -> None:
        self._channel = channel
        self._store = store
        self._sending = threading.Lock()

    def run(self) -> None:
        decoder = msgpack.Decoder(tuple[int, messages.Command])
        while True:
            number, command = decoder.decode(self._channel.recv_bytes())
            try:
                self._obey(command, partial(self._answer, number))
            except SetupError as error:
                if not isinstance(
                    command, messages.LoadModel | messages.Allocate | messages.OpenBlocks
                ):
                    raise  # the first rank is inside a collective, and would never look
                self._answer(number, refusal=str(error))

    def _obey(self, command: messages.Command, answer: Callable[..., None]) -> None:
        match command:
            case RunStep():
                self._runner.follow(command)
            case messages.Send(target, pages, slots):
                self._mover.write(Write(target, pages, slots, answer))
            case messages.Scatter(pages, slot, senders):
                scatter(self._runner.pools, pages, slot, senders)
                answer()
            case messages.Digest(pages, slot):
                answer(head_digests(self._runner.pools, pages, slot))
            case messages.StartMover(backend):
                answer(self._start_mover(backend))
            case messages.OpenInbound():
                answer(self._mover.open_inbound().result())
            case messages.CloseInbound(target):
                self._mover.close_inbound(target, answer)
            case messages.Forget(target):
                self._mover.forget(target)
            case messages.HoldAdapter():
                threading.Thread(target=self._hold, args=(command, answer), daemon=True).start()
            case messages.DropAdapter(digest) if self._runner.adapters:
                self._runner.adapters.drop(digest)
            case messages.OpenBlocks(count, block_bytes):
                self._copier = RankCopier(self._runner.pools, count, block_bytes[self._rank.index])
                answer(self._copier.blocks.descriptor)
            case messages.CopyBlocks(copy, loads):
                self._copier.copy(copy, loads, lambda _: answer())
            case messages.LoadModel():
                answer(self._load(command))
            case messages.Allocate(sizes):
                self._runner = self._builder.allocate_follower(sizes)
                answer()
            case messages.Join(backend):
                join_group(backend, self._rank, self._builder.device, self._store)
                self._builder.warm_up(self._runner)
                gc.freeze()
                answer()

    def _load(self, command: messages.LoadModel) -> Loaded:
        device, self._rank = command.engine.device, command.rank
        if command.worker and (objection := bind_to_device(device, command.worker, Hardware())):
            raise SetupError(f"--require-rdma is set, but on {device} {objection}.")
        self._builder = Builder(resolve(command.model, weights=True), command.engine, self._rank)
        return self._builder.read()

    def _hold(self, command: messages.HoldAdapter, answer: Callable[..., None]) -> None:
        assert self._runner.adapters
        try:
            self._runner.adapters.read(Path(command.folder), command.digest)
        except Exception as error:  # no file of an adapter may end the worker's streams
            answer(refusal=str(error) or repr(error))
        else:
            answer()

    def _start_mover(self, backend: str) -> str | None:
        try:
            self._mover = Mover(self._runner.pools, backend)
        except TransferError as error:
            return str(error)
        return None

    def _answer(self, number: int, value: Any = None, refusal: str | None = None) -> None:
        result = messages.Result(number, Raw(msgpack.encode(value)), refusal)
        with self._sending:
            self._channel.send_bytes(msgpack.encode(result))


def _die(error: BaseException | None) -> None:
    """At once, since an orderly exit would wait for NIXL and NCCL."""
    if not isinstance(error, EOFError | ConnectionError):
        traceback.print_exception(error)
    os._exit(1)


def _main() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)  # a worker needs all its ranks while it drains
    die_with_parent(os.getpid())
    channel, store = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)  # or a compiler that outlived it would hide its death
    sys.excepthook = lambda _, error, __: _die(error)
    threading.excepthook = lambda raised: _die(raised.exc_value)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    with torch.inference_mode():
        CommandLoop(Connection(channel), store).run()


if __name__ == "__main__":
    _main()
