"""The processes of `baton serve`, and where a further worker can go."""

import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil
from msgspec.structs import replace

from baton.engine.sizing import GIB
from baton.errors import SetupError
from baton.options import WorkerOptions
from baton.protocol.connection import join_address
from baton.protocol.listener import listen
from baton.protocol.messages import Role
from baton_launcher.child import Assignment, Child
from baton_launcher.machine import Machine, Share, extend
from baton_launcher.models import LocalModel
from baton_launcher.options import LogOptions
from baton_launcher.roles import LOOPBACK, WorkerService


@dataclass(eq=False)
class ManagedProcess:
    """The router or one worker. It keeps its name and port while its child process is restarted."""

    assignment: Assignment
    listener: socket.socket
    environment: dict[str, str]
    child: Child = field(init=False)
    ready: bool = False

    def __post_init__(self) -> None:
        self.name = self.assignment.name
        self.host, self.port = self.listener.getsockname()[:2]
        self.address = join_address(self.host, self.port)

    @property
    def exit_reason(self) -> str:
        if self.child.error:
            return self.child.error
        status = self.child.exited.result()
        if status == -signal.SIGKILL:
            return f"{self.name} was killed, perhaps for lack of memory."
        if status < 0:
            return f"{self.name} was ended by a signal: {signal.strsignal(-status)}."
        return f"{self.name} exited with status {status}."


class LocalFleet:
    """The workers that hold a share of this machine. It starts no process itself."""

    def __init__(
        self,
        machine: Machine,
        models: Sequence[LocalModel],
        shares: Sequence[Share],
        options: WorkerOptions,
        logs: LogOptions,
        environment: dict[str, str],
    ) -> None:
        self.workers: dict[ManagedProcess, Share] = {}
        self._machine = machine
        self._models = {model.name: model for model in models}
        self.options = options
        self._logs = logs
        self._environment = environment
        self._history: list[Share] = []
        for share in shares:
            self._add(share)

    def grow(self, model: str, roles: Sequence[Role]) -> list[ManagedProcess]:
        """Raises SetupError, and adds none, unless there is room for all."""
        models, held = list(self._models.values()), list(self.workers.values())
        shares = extend(self._machine, models, self._history, held, self._models[model], roles)
        if shares[0].engine.device == "cpu":
            self._require_memory(model, len(shares))
        return [self._add(share) for share in shares]

    def switch(self, address: str, role: Role) -> None:
        for process, share in self.workers.items():
            if process.address == address:
                self.workers[process] = share = replace(share, role=role)
                process.assignment = self._assignment(share, process.port)

    def _add(self, share: Share) -> ManagedProcess:
        listener = listen(LOOPBACK, 0)
        assignment = self._assignment(share, listener.getsockname()[1])
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share.threads))}
        process = ManagedProcess(assignment, listener, self._environment | threads)
        self.workers[process] = share
        self._history.append(share)
        return process

    def _assignment(self, share: Share, port: int) -> Assignment:
        options = replace(self.options, host=LOOPBACK, port=port, served_model_name=(share.model,))
        model = self._models[share.model].settings.model
        service = WorkerService(share.role, model, share.engine, options)
        return Assignment(share.name, service, self._logs)

    def _require_memory(self, model: str, count: int) -> None:
        """Or the system would end one of the workers that serve, to make room."""
        own = (each for each, share in self.workers.items() if share.model == model and each.ready)
        needed = count * max((process.child.memory for process in own), default=0)
        if needed > (free := psutil.virtual_memory().available):
            raise SetupError(
                f"{count} more workers need about {needed / GIB:.1f} GiB, "
                f"and this machine has {free / GIB:.1f} GiB free."
            )
