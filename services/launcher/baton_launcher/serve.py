"""`baton serve`: a router and its workers, as processes on this machine."""

import asyncio
import dataclasses
import json
import logging
import secrets
import shlex
import signal
import time
from collections.abc import Sequence

from msgspec.structs import replace

from baton.loading.source import is_folder
from baton.options import WorkerOptions
from baton.protocol.listener import listen
from baton_launcher.capacity import fit_fleet
from baton_launcher.child import Assignment
from baton_launcher.machine import survey
from baton_launcher.models import LocalModel
from baton_launcher.options import LogOptions
from baton_launcher.processes import LocalFleet, ManagedProcess
from baton_launcher.roles import RouterService
from baton_launcher.supervisor import Supervisor
from baton_router.options import ModelSettings

log = logging.getLogger(__name__)


def prepare(models: Sequence[LocalModel], worker: WorkerOptions, logs: LogOptions) -> Supervisor:
    """Takes the port and downloads the models, so that what fails here fails early and once."""
    first = models[0].settings.router
    listener = listen(first.host, first.port)
    machine = survey(*(model.engine.device for model in models))
    sources, shares = fit_fleet(machine, models)

    token = first.fleet_token or secrets.token_urlsafe(32)
    port, environment, pinned = listener.getsockname()[1], {}, []
    for model, source in zip(models, sources, strict=True):
        options = model.settings.model
        if not is_folder(options.model):
            # Every process, a later one too, loads this very commit, and none waits for the Hub.
            options = replace(options, revision=source.folder.name)
            environment["HF_HUB_OFFLINE"] = "1"
        router = replace(model.settings.router, port=port, fleet_token=token)
        settings = ModelSettings(options, model.settings.api, router)
        pinned.append(dataclasses.replace(model, settings=settings))

    worker = replace(worker, fleet_token=token)
    fleet = LocalFleet(machine, pinned, shares, worker, logs, environment)
    front = Assignment("router", RouterService(tuple(model.settings for model in pinned)), logs)
    places = ", ".join(f"{share.name} on {share.engine.device}" for share in shares)
    log.info("Starting a router, %s", places)
    max_restarts = models[0].fleet.max_restarts
    return Supervisor(ManagedProcess(front, listener, environment), fleet, max_restarts)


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
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if api.api_key or api.keys_file else ""
    return (
        f"\nBaton is serving {', '.join(names)} at {supervisor.url} "
        f"(ready in {seconds:.1f} s). Try:\n\n"
        f"  curl {supervisor.url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}\n"
    )
