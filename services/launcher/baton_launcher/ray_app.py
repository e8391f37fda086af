"""Baton as a Ray Serve application: `serve run baton_launcher.ray_app:build model=MODEL`."""

import os
import re
import secrets
import signal
import threading
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.protocol.connection import join_address
from baton.protocol.messages import Role
from baton_launcher.flags import variable_name
from baton_launcher.options import FleetOptions, LogOptions, RayOptions
from baton_launcher.roles import RouterService, WorkerService
from baton_router.api.options import ApiOptions
from baton_router.options import ModelSettings, RouterOptions

try:
    import ray
    from ray import serve
except ImportError:
    raise SetupError("Ray Serve is missing: install Baton with its [ray] extra.") from None

from baton_launcher.ray_replicas import Roster, RouterReplica, WorkerReplica

NAME = "baton"
# Serve's default is 5. The router has its own queue, and knows when to refuse.
MAX_STREAMS = 100_000
EXIT_GRACE_S = 10

_STRUCTS: list[Any] = [ModelOptions, ApiOptions, RouterOptions, FleetOptions, RayOptions]
_STRUCTS += [EngineOptions, WorkerOptions, LogOptions]
# Serve has its own settings for these.
_NOT_ARGUMENTS = {"host", "port", "advertise_host", "http_port", "workers", "redis", "ray"}
_NOT_ARGUMENTS |= {"max_restarts", "serve_old_routers"}


def build(arguments: dict[str, Any]) -> serve.Application:
    """The arguments are the flags of `baton serve`, with underscores: max_model_len=4096."""
    known = {name for struct in _STRUCTS for name in struct.__struct_fields__} - _NOT_ARGUMENTS
    if unknown := sorted(arguments.keys() - known):
        raise SetupError(f"The application has no argument {unknown[0]}.")
    variables = {name: os.environ.get(variable_name(name) or "") for name in known}
    values = {name: value for name, value in variables.items() if value} | arguments
    model, api, router, *others = (_convert(struct, values) for struct in _STRUCTS)
    return _bind(RouterService((ModelSettings(model, api, router),)), *others)


def _convert(struct: Any, values: dict[str, Any]) -> Any:
    given = {}
    for field in msgspec.structs.fields(struct):
        if field.name in values:
            value = values[field.name]
            is_list = field.default == () and isinstance(value, str)
            given[field.name] = value.split() if is_list else value
    try:
        return msgspec.convert(given, struct, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"The application's arguments: {error}.") from None


def _bind(
    front: RouterService,
    fleet: FleetOptions,
    placement: RayOptions,
    engine: EngineOptions,
    worker: WorkerOptions,
    logs: LogOptions,
) -> serve.Application:
    if engine.device not in ("auto", "cpu", "cuda"):
        raise SetupError(f"--device {engine.device}: Ray picks the GPU, so use auto, cpu or cuda.")
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    on_gpu = engine.device == "cuda" or (engine.device == "auto" and gpus > 0)
    share, degree = placement.gpus_per_worker if on_gpu else 0, engine.tensor_parallel_size
    if degree > 1 and 0 < share < 1:
        raise SetupError("Ray shares only single GPUs: drop --gpus-per-worker.")
    engine = replace(
        engine,
        device="cuda" if on_gpu else "cpu",
        gpu_memory_utilization=engine.gpu_memory_utilization * (share or 1),
    )
    token = front.router.fleet_token or secrets.token_urlsafe(32)
    (only,) = front.models
    model, api = _pin(only.model), front.api
    front = RouterService((ModelSettings(model, api, replace(front.router, fleet_token=token)),))
    worker = replace(worker, fleet_token=token, served_model_name=())

    # Serve would log a line for every heartbeat, and the router logs its own requests.
    quiet = {"enable_access_log": False}
    roster = serve.deployment(
        Roster, name="roster", ray_actor_options={"num_cpus": 0}, logging_config=quiet
    ).bind()
    prefill = int(on_gpu and gpus >= 2 * degree) if fleet.prefill is None else fleet.prefill
    counts: dict[Role, int] = {"prefill": prefill, "decode": fleet.decode}
    threads = max(placement.cpus_per_worker // degree, 1)
    pools = [
        serve.deployment(
            WorkerReplica,
            name=role,
            num_replicas=count,
            ray_actor_options={"num_cpus": placement.cpus_per_worker, "num_gpus": share * degree},
            health_check_period_s=2,
            graceful_shutdown_timeout_s=worker.drain_timeout + EXIT_GRACE_S,
            max_constructor_retry_count=fleet.max_restarts + 1,
        ).bind(WorkerService(role, model, engine, worker), threads, logs, roster)
        for role, count in counts.items()
        if count
    ]
    return serve.deployment(
        serve.ingress()(RouterReplica),
        name="router",
        num_replicas=placement.routers,
        max_ongoing_requests=MAX_STREAMS,
        graceful_shutdown_timeout_s=front.router.drain_timeout + EXIT_GRACE_S,
        logging_config=quiet,
    ).bind(front, logs, roster, *pools)


def _pin(model: ModelOptions) -> ModelOptions:
    """So that a replica on any node, and one restarted next month, loads the same weights."""
    folder = Path(model.model).expanduser()
    if folder.is_absolute() or folder.is_dir():  # it need not exist on this node
        return replace(model, model=str(folder.absolute()))
    return replace(model, revision=resolve(model, weights=False).folder.name)


def run(
    front: RouterService,
    fleet: FleetOptions,
    placement: RayOptions,
    engine: EngineOptions,
    worker: WorkerOptions,
    logs: LogOptions,
) -> None:
    """`baton serve --ray`. On SIGTERM or Ctrl-C it takes the application off the cluster."""
    try:
        ray.init(None if placement.ray == "default" else placement.ray, include_dashboard=False)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"--ray {placement.ray}: {str(error).splitlines()[0]}") from None
    (only,) = front.models
    names = only.names
    front = RouterService((replace(only, api=replace(only.api, served_model_name=names)),))
    application = _bind(front, fleet, placement, engine, worker, logs)

    host, port = front.router.host, front.router.port
    serve.start(http_options={"host": host, "port": port})
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    try:
        serve.run(application, name=NAME)
        url = f"http://{join_address(host, port)}"
        print(f"\nBaton is serving {names[0]} at {url} on Ray.\n", flush=True)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:
        raise SetupError(_replicas_complaint() or str(error)) from None
    finally:
        serve.delete(NAME)


def _replicas_complaint() -> str | None:
    """Serve keeps a failed replica's traceback as text, which ends with the SetupError."""
    application = serve.status().applications.get(NAME)
    for deployment in application.deployments.values() if application else ():
        if found := re.search(r"SetupError: (.+)", deployment.message):
            return found[1]
    return None
