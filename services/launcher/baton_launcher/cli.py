"""The `baton` command. A command's flags are the fields of the option Structs that it takes."""

import asyncio
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from baton.errors import SetupError
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.protocol.messages import Role
from baton_launcher import changes
from baton_launcher import serve as local
from baton_launcher.arguments.entries import Entry, read_entries
from baton_launcher.arguments.rewrite import rewrite
from baton_launcher.chat import chat
from baton_launcher.flags import flags_of, with_flags
from baton_launcher.logs import log_at_start, start_logging
from baton_launcher.models import OWN_FLAGS, OWN_PLANNER_FLAGS, local_models, settings_of
from baton_launcher.options import (
    AdminOptions,
    DoctorOptions,
    DownloadOptions,
    DrainOptions,
    FleetOptions,
    LogOptions,
    ModelsOptions,
    PlannedOptions,
    RayOptions,
    ScaleOptions,
    StatusOptions,
    VerifyOptions,
)
from baton_launcher.roles import RouterService, WorkerService
from baton_loadtest.options import (
    PlanOptions,
    ProfileOptions,
    RunOptions,
    ServerOptions,
    WorkerModelOptions,
    WorkloadOptions,
)
from baton_planner.options import ClusterOptions, PlannedModel, PolicyOptions, check_distinct
from baton_router.api.options import ApiOptions
from baton_router.options import RouterOptions

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"baton {metadata.version('baton-serve')}")
        raise typer.Exit


@app.callback()
def baton(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves hybrid language models on separate prefill and decode workers."""


def _entries(command: str, model: ModelOptions, several: ModelsOptions) -> list[Entry]:
    if not several.models:
        return [Entry({"model": model.model})]
    return read_entries(several.models, command, flags_of(app), OWN_FLAGS)


@app.command()
@with_flags
def serve(
    model: ModelOptions,
    models: ModelsOptions,
    fleet: FleetOptions,
    engine: EngineOptions,
    ray: RayOptions,
    router: Annotated[RouterOptions, "workers", "redis"],
    api: ApiOptions,
    worker: Annotated[
        WorkerOptions,
        "host",
        "port",
        "advertise_host",
        "http_port",
        "redis",
        "served_model_name",
        "serve_old_routers",
    ],
    logs: LogOptions,
) -> None:
    """Start a router and its workers on this machine, or with --ray on a Ray cluster.

    MODEL may be several. It also takes the flags of `vllm serve`, and --config FILE for flags in
    YAML.
    """
    start_logging("launcher", logs)
    entries = _entries("serve", model, models)
    settings = settings_of(entries, model, api, router)
    if ray.ray is not None:
        if len(entries) > 1:
            raise SetupError("--ray serves one model: start an application for each.")
        from baton_launcher import ray_app

        fleet, engine = entries[0].over(fleet), entries[0].over(engine)
        return ray_app.run(RouterService(settings), fleet, ray, engine, worker, logs)
    if ray != RayOptions():
        raise SetupError("--routers, --cpus-per-worker and --gpus-per-worker need --ray.")
    supervisor = local.prepare(local_models(entries, settings, fleet, engine), worker, logs)
    asyncio.run(local.serve(supervisor))


@app.command()
@with_flags
def router(
    model: ModelOptions,
    models: ModelsOptions,
    router: RouterOptions,
    api: ApiOptions,
    logs: LogOptions,
) -> None:
    """Start one router, which finds its workers through --redis or --workers.

    MODEL may be several.
    """
    start_logging("router", logs)
    RouterService(settings_of(_entries("router", model, models), model, api, router)).run()


def _add_worker_command(role: Role) -> None:
    @app.command(role, help=f"Start one {role} worker.")
    @with_flags
    def command(
        model: ModelOptions,
        worker: WorkerOptions,
        engine: EngineOptions,
        logs: LogOptions,
    ) -> None:
        start_logging(role, logs)
        WorkerService(role, model, engine, worker).run()


_add_worker_command("prefill")
_add_worker_command("decode")


@app.command()
@with_flags
def warm(model: ModelOptions, engine: EngineOptions, logs: LogOptions) -> None:
    """Download a model and compile its kernels, so that a later start is quick."""
    start_logging("warm", logs)
    from baton.worker.warm import warm

    warm(model, engine)


@app.command()
@with_flags
def verify(
    model: Annotated[ModelOptions, "load_format"],
    check: VerifyOptions,
    fleet: Annotated[FleetOptions, "max_restarts"],
    engine: EngineOptions,
    logs: LogOptions,
) -> None:
    """Compare a server's logprobs with those of transformers. Exits with 1 on a mismatch."""
    start_logging("verify", logs)
    from baton_launcher.verify import verify

    if not verify(model, check, fleet, engine, logs):
        raise typer.Exit(1)


app.command()(chat)


@app.command()
@with_flags
def loadtest(server: ServerOptions, workload: WorkloadOptions, run: RunOptions) -> None:
    """Send a workload to any OpenAI-compatible server. Exits with 1 if it misses the SLO."""
    from baton_loadtest.loadtest import loadtest

    raise typer.Exit(loadtest(server, workload, run))


@app.command()
@with_flags
def plan(
    workers: WorkerModelOptions, fleet: PlanOptions, workload: WorkloadOptions, run: RunOptions
) -> None:
    """Simulate fleets, to find the cheapest that holds an SLO."""
    from baton_loadtest.simulator.plan import plan

    raise typer.Exit(plan(workers, fleet, workload, run))


@app.command()
@with_flags
def profile(
    model: ModelOptions, profile: ProfileOptions, engine: EngineOptions, logs: LogOptions
) -> None:
    """Time a model's steps on this machine's GPU, for `baton plan`."""
    start_logging("profile", logs)
    from baton_loadtest.simulator import measure

    measure.profile(model, profile, engine)


@app.command()
@with_flags
def download(model: ModelOptions, what: DownloadOptions, logs: LogOptions) -> None:
    """Download a model, on a machine that needs no GPU, and print its folder."""
    start_logging("download", logs)
    if what.adapter:
        from baton.loading.adapter import find_adapter

        print(find_adapter(model.model, model.revision)[0])
    else:
        from baton.loading.source import resolve

        print(resolve(model, weights=True).folder)


@app.command()
@with_flags
def status(router: StatusOptions) -> None:
    """Show a fleet's workers, as a router sees them."""
    from baton_launcher.status import show

    show(router)


@app.command()
@with_flags
def drain(worker: DrainOptions, router: AdminOptions) -> None:
    """Move a worker's streams to its peers, then let it exit or take the other role."""
    changes.drain(worker, router)


@app.command()
@with_flags
def scale(pools: ScaleOptions, router: AdminOptions) -> None:
    """Give a running fleet this many workers, by switching, starting or draining some."""
    changes.scale(pools, router)


@app.command()
@with_flags
def doctor(checks: DoctorOptions) -> None:
    """Report on GPUs, RDMA and kernels, and time transfers between a fleet's workers."""
    from baton_launcher.doctor import examine

    if not examine(checks):
        raise typer.Exit(1)


@app.command()
@with_flags
def planner(
    cluster: ClusterOptions, models: PlannedOptions, policy: PolicyOptions, logs: LogOptions
) -> None:
    """Size a fleet's prefill and decode Deployments on Kubernetes."""
    start_logging("planner", logs)
    entries = [Entry({"model": ""})]
    if models.models:
        entries = read_entries(models.models, "planner", flags_of(app), OWN_PLANNER_FLAGS)
    planned = [PlannedModel(e.fields["model"], e.over(cluster), e.over(policy)) for e in entries]
    check_distinct(planned)
    from baton_planner.main import run

    run(planned)


def _fill_ray(arguments: list[str]) -> list[str]:
    """Typer has no flag whose value may be left out."""
    following = [*arguments[1:], "-"]
    return [
        "--ray=default" if argument == "--ray" and after.startswith("-") else argument
        for argument, after in zip(arguments, following, strict=False)
    ]


def main() -> None:
    try:
        line = rewrite(_fill_ray(sys.argv[1:]), flags_of(app), os.environ)
        os.environ |= line.environment
        log_at_start(line.notes)
        app(line.arguments, prog_name="baton")
    except SetupError as error:
        sys.exit(f"baton: {error}")
