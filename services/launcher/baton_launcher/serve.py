"""`baton serve`: a router and its workers, as processes on this machine."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
import time
from collections.abc import Sequence

from msgspec.structs import replace

from baton.loading.source import is_folder
from baton.options import WorkerOptions
from baton.protocol.connection import join_address
from baton.protocol.listener import listen
from baton_launcher.capacity import fit_fleet
from baton_launcher.child import Assignment
from baton_launcher.machine import survey
from baton_launcher.models import LocalModel
from baton_launcher.options import LogOptions
from baton_launcher.roles import LOOPBACK, RouterService, WorkerService
from baton_launcher.supervisor import ManagedProcess, Supervisor
from baton_router.options import ModelSettings

log = logging.getLogger(__name__)


def prepare(models: Sequence[LocalModel], worker: WorkerOptions, logs: LogOptions) -> Supervisor:
    """Takes the port and downloads the models, so that what fails here fails early and once."""
    first = models[0].settings.router
    listener = listen(first.host, first.port)
    machine = survey(*(model.engine.device for model in models))
    sources, shares = fit_fleet(machine, models)
    listeners = [listen(LOOPBACK, 0) for _ in shares]

    environment, pinned = {}, {}
    for model, source in zip(models, sources, strict=True):
        pinned[model.name] = options = model.settings.model
        if not is_folder(options.model):
            # Every process, a later one too, loads this very commit, and none waits for the Hub.
            pinned[model.name] = replace(options, revision=source.folder.name)
            environment["HF_HUB_OFFLINE"] = "1"

    token = first.fleet_token or secrets.token_urlsafe(32)
    worker = replace(worker, host=LOOPBACK, fleet_token=token)
    workers = []
    for share, own in zip(shares, listeners, strict=True):
        meeting = replace(worker, port=own.getsockname()[1], served_model_name=(share.model,))
        service = WorkerService(share.role, pinned[share.model], share.engine, meeting)
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share.threads))}
        workers.append(
            ManagedProcess(Assignment(share.name, service, logs), own, environment | threads)
        )

    port = listener.getsockname()[1]
    addresses = tuple(join_address(process.host, process.port) for process in workers)
    front = RouterService(
        tuple(
            ModelSettings(
                pinned[model.name],
                model.settings.api,
                replace(model.settings.router, port=port, fleet_token=token, workers=addresses),
            )
            for model in models
        )
    )
    places = ", ".join(f"{share.name} on {share.engine.device}" for share in shares)
    log.info("Starting a router, %s", places)
    router = ManagedProcess(Assignment("router", front, logs), listener, environment)
    return Supervisor(router, workers, models[0].fleet.max_restarts)


async def serve(supervisor: Supervisor) -> None:
    """SIGTERM lets running requests finish first. Ctrl-C, or a second SIGTERM, does not."""
    began = time.monotonic()
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task is not None
    received: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        received.append(number)
        task.cancel()

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, on_signal, number)
    try:
        await supervisor.start()
        print(_welcome(supervisor, time.monotonic() - began), flush=True)
        try:
            await supervisor.watch()
        except asyncio.CancelledError:
            if received == [signal.SIGTERM]:
                log.info("Letting running requests finish")
                await supervisor.drain()
    except asyncio.CancelledError:
        pass
    finally:
        for number in signal.SIGINT, signal.SIGTERM:
            loop.add_signal_handler(number, lambda: None)
        await supervisor.stop()


def _welcome(supervisor: Supervisor, seconds: float) -> str:
    api = supervisor.settings.api
    names = [model.names[0] for model in supervisor.settings.models]
    messages = [{"role": "user", "content": "Hello!"}]
    body = {"model": names[0], "messages": messages, "max_tokens": 64}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if api.api_key else ""
    return (
        f"\nBaton is serving {', '.join(names)} at {supervisor.url} "
        f"(ready in {seconds:.1f} s). Try:\n\n"
        f"  curl {supervisor.url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}\n"
    )
