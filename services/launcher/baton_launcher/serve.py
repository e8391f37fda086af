"""`baton serve`: a router and its workers, as processes on this machine."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
import time

from msgspec.structs import replace

from baton.loading.source import is_folder
from baton.options import EngineOptions, WorkerOptions
from baton.protocol.connection import join_address
from baton.protocol.listener import listen
from baton_launcher.capacity import fit_fleet
from baton_launcher.child import Assignment
from baton_launcher.machine import survey
from baton_launcher.options import FleetOptions, LogOptions
from baton_launcher.roles import LOOPBACK, RouterService, WorkerService
from baton_launcher.supervisor import ManagedProcess, Supervisor
from baton_router.options import ModelSettings

log = logging.getLogger(__name__)


def prepare(
    front: RouterService,
    fleet: FleetOptions,
    engine: EngineOptions,
    worker: WorkerOptions,
    logs: LogOptions,
) -> Supervisor:
    """Takes the port and downloads the model, so that what fails here fails early and once."""
    listener = listen(front.router.host, front.router.port)
    model = front.models[0].model
    source, shares = fit_fleet(model, survey(engine.device), fleet, engine)
    listeners = [listen(LOOPBACK, 0) for _ in shares]

    environment = {}
    if not is_folder(model.model):
        # Every process, a restarted one too, loads this very commit, and none waits for the Hub.
        model = replace(model, revision=source.folder.name)
        environment["HF_HUB_OFFLINE"] = "1"

    token = front.router.fleet_token or secrets.token_urlsafe(32)
    worker = replace(worker, host=LOOPBACK, fleet_token=token)
    workers = []
    for share, own in zip(shares, listeners, strict=True):
        options = replace(worker, port=own.getsockname()[1])
        service = WorkerService(share.role, model, share.engine, options)
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share.threads))}
        workers.append(
            ManagedProcess(Assignment(share.name, service, logs), own, environment | threads)
        )

    router = replace(
        front.router,
        port=listener.getsockname()[1],
        fleet_token=token,
        workers=tuple(join_address(process.host, process.port) for process in workers),
    )
    assignment = Assignment(
        "router", RouterService((ModelSettings(model, front.api, router),)), logs
    )
    places = ", ".join(f"{share.name} on {share.engine.device}" for share in shares)
    log.info("Starting a router, %s", places)
    return Supervisor(
        ManagedProcess(assignment, listener, environment), workers, fleet.max_restarts
    )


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
    name = supervisor.settings.models[0].names[0]
    body = {"model": name, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if api.api_key else ""
    return (
        f"\nBaton is serving {name} at {supervisor.url} (ready in {seconds:.1f} s). Try:\n\n"
        f"  curl {supervisor.url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}\n"
    )
