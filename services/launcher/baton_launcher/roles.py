"""Runs one router or one worker in this process. Only here does the launcher import a service."""

import os
import socket

from msgspec import Struct

from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.protocol.messages import Role
from baton_router.api.options import ApiOptions
from baton_router.options import RouterOptions

LOOPBACK = "127.0.0.1"


class RouterService(Struct, frozen=True, tag=True):
    model: ModelOptions
    api: ApiOptions
    router: RouterOptions

    def run(self, listener: socket.socket | None = None) -> None:
        from baton_router.main import run

        run(self.model, self.api, self.router, listener)


class WorkerService(Struct, frozen=True, tag=True):
    role: Role
    model: ModelOptions
    engine: EngineOptions
    worker: WorkerOptions

    def run(self, listener: socket.socket | None = None) -> None:
        if self.worker.host in (LOOPBACK, "::1", "localhost"):
            # UCX would otherwise listen on every interface, and it checks no token.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # By default torch's idle threads spin for milliseconds. With one core taken by another
        # process, that makes a step on the CPU ten times slower.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        if self.role == "prefill":
            from baton_prefill import run
        else:
            from baton_decode import run

        run(self.model, self.engine, self.worker, listener)
