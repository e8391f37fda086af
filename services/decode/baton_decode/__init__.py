"""The decode role: it runs streams, and prefills those prompts that the router sends it."""

import socket

from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.worker.main import run_worker


def run(
    model: ModelOptions,
    engine: EngineOptions,
    worker: WorkerOptions,
    listener: socket.socket | None = None,
) -> None:
    """Serve until drained. `listener`, if given, takes the place of the host and the port."""
    run_worker("decode", model, engine, worker, listener)
