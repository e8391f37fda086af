"""The prefill role: it computes prompts, and hands each sequence off after its first token."""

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
    run_worker("prefill", model, engine, worker, listener)
