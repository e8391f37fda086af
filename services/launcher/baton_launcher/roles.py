"""Runs one router or one worker in this process. Only here does the launcher import a service."""

import logging
import os
import re
import socket

from msgspec import Struct

from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.protocol.messages import Role
from baton_router.api.options import ApiOptions
from baton_router.options import ModelSettings, RouterOptions

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


class RouterService(Struct, frozen=True, tag=True):
    models: tuple[ModelSettings, ...]

    @property
    def api(self) -> ApiOptions:
        """For what is the same in every model, as is `router`."""
        return self.models[0].api

    @property
    def router(self) -> RouterOptions:
        return self.models[0].router

    def run(self, listener: socket.socket | None = None, link: socket.socket | None = None) -> None:
        from baton_router.main import run

        run(self.models, listener, link)


class WorkerService(Struct, frozen=True, tag=True):
    role: Role
    model: ModelOptions
    engine: EngineOptions
    worker: WorkerOptions

    def run(self, listener: socket.socket | None = None) -> None:
        if self.worker.host in (LOOPBACK, "::1", "localhost"):
            # UCX would otherwise listen on every interface, and it checks no token.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
            os.environ.setdefault("FI_TCP_IFACE", "lo")  # and so would libfabric
        keep_memory_shareable()
        # By default torch's idle threads spin for milliseconds. With one core taken by another
        # process, that makes a step on the CPU ten times slower.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        if self.role == "prefill":
            from baton_prefill import run
        else:
            from baton_decode import run

        run(self.model, self.engine, self.worker, listener)


def keep_memory_shareable() -> None:
    """Call it before torch is imported. CUDA IPC cannot share memory in expandable segments."""
    for variable in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        settings = os.environ.get(variable, "")
        changed = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
        if changed != settings:
            log.warning(
                "Ignoring expandable_segments in %s: handoffs would lose CUDA IPC", variable
            )
            os.environ[variable] = changed
