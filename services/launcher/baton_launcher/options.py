"""The launcher's own settings. Each field is also a flag, with its description as the help."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.errors import SetupError


class LogOptions(Struct, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least that is logged.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        Meta(description="With `json` a line is an object, and workers log each request too."),
    ] = "text"


class ModelsOptions(Struct, frozen=True, kw_only=True):
    models: Annotated[
        tuple[str, ...],
        Meta(
            description="Several models. Each is MODEL, NAME=MODEL, or a JSON object with `model` "
            "and flags of its own."
        ),
    ] = ()


class PlannedOptions(Struct, frozen=True, kw_only=True):
    models: Annotated[
        tuple[str, ...],
        Meta(
            description="For routers with several models. Each is a JSON object with the model's "
            "first name in `model`, its Deployments, and any targets and bounds of its own."
        ),
    ] = ()


class FleetOptions(Struct, frozen=True, kw_only=True):
    """The workers that `baton serve` starts."""

    prefill: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Prefill workers. Default: 1 if there are GPUs for two workers, else 0."),
    ] = None
    decode: Annotated[int, Meta(ge=1, description="Decode workers.")] = 1
    prefer_split: Annotated[
        bool, Meta(description="Default to a prefill worker on one device too, if both copies fit.")
    ] = False
    max_restarts: Annotated[
        int, Meta(ge=0, description="Most restarts of one worker within five minutes.")
    ] = 5


class VerifyOptions(Struct, frozen=True, kw_only=True):
    url: Annotated[
        str | None, Meta(description="A running server to check. Default: start one for the check.")
    ] = None
    api_key: Annotated[str | None, Meta(description="The key of the server at --url.")] = None
    served_model_name: Annotated[
        str | None, Meta(description="Which of its models. Default: MODEL, or else the first.")
    ] = None
    reference_device: Annotated[
        str, Meta(description="Where `transformers` runs: `cpu`, `cuda` or `cuda:N`.")
    ] = "cpu"


class RayOptions(Struct, frozen=True, kw_only=True):
    ray: Annotated[
        str | None,
        Meta(
            description="Serve on the Ray cluster at this address. With none, on the one that "
            "runs here, or else on a new one."
        ),
    ] = None
    routers: Annotated[int, Meta(ge=1, description="With --ray: how many routers.")] = 1
    cpus_per_worker: Annotated[
        int, Meta(ge=1, description="With --ray: the cores that each worker reserves and uses.")
    ] = 1
    gpus_per_worker: Annotated[
        float, Meta(gt=0, le=1, description="With --ray: each worker's share of a GPU.")
    ] = 1.0


class AdminOptions(Struct, frozen=True, kw_only=True):
    url: Annotated[str, Meta(description="A router.")] = "http://127.0.0.1:8000"
    admin_key: Annotated[str | None, Meta(description="The router's --admin-key.")] = None
    api_key: Annotated[str | None, Meta(description="Its API key, if it has no admin key.")] = None


class StatusOptions(AdminOptions, frozen=True, kw_only=True):
    watch: Annotated[bool, Meta(description="Refresh every second, until Ctrl-C.")] = False


class DownloadOptions(Struct, frozen=True, kw_only=True):
    adapter: Annotated[bool, Meta(description="MODEL is a LoRA adapter.")] = False


class DrainOptions(Struct, frozen=True, kw_only=True):
    worker: Annotated[str, Meta(description="Its id or its address, from `baton status`.")]
    switch_to: Annotated[
        Literal["prefill", "decode"] | None,
        Meta(description="Go on in this role, with the same weights and cache, and do not exit."),
    ] = None
    force: Annotated[bool, Meta(description="Even if it is its model's last decode worker.")] = (
        False
    )


class ScaleOptions(Struct, frozen=True, kw_only=True):
    prefill: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Prefill workers. Default: as now.")
    ] = None
    decode: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Decode workers. Default: as now.")
    ] = None
    model: Annotated[str | None, Meta(description="Whose, if the router has several.")] = None

    def __post_init__(self) -> None:
        if self.prefill is None and self.decode is None:
            raise SetupError("Give --prefill N, --decode N, or both.")


class DoctorOptions(Struct, frozen=True, kw_only=True):
    machine: Annotated[bool, Meta(description="Report on GPUs, RDMA and kernels here.")] = True
    nixl_backend: Annotated[
        Literal["UCX", "LIBFABRIC"], Meta(description="The backend to try on this machine.")
    ] = "UCX"
    url: Annotated[
        str | None, Meta(description="A router whose fleet to test, such as `baton serve`'s.")
    ] = None
    admin_key: Annotated[str | None, Meta(description="The router's --admin-key.")] = None
    api_key: Annotated[str | None, Meta(description="The router's --api-key.")] = None
    redis: Annotated[str | None, Meta(description="The Redis of a fleet to test.")] = None
    workers: Annotated[
        tuple[str, ...], Meta(description="A worker's host:port, for a fleet without Redis.")
    ] = ()
    fleet_token: Annotated[str, Meta(description="The fleet's --fleet-token.")] = ""
    tokens: Annotated[int, Meta(ge=1, description="Length of the prefix to transfer.")] = 2048
    min_gb_per_s: Annotated[
        float, Meta(ge=0, description="Fail if a transfer moves fewer gigabytes a second.")
    ] = 0.0

    def __post_init__(self) -> None:
        for address in self.workers:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise SetupError(f"--workers takes host:port, not {address!r}.")
