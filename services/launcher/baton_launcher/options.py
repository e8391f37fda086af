"""The launcher's own settings. Each field is also a flag, with its description as the help."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.errors import SetupError


class LogOptions(Struct, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="The least that is logged.")
    ] = "info"


class ParallelOptions(Struct, frozen=True, kw_only=True):
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, description="GPUs for each worker. Only 1 is supported.")
    ] = 1

    def __post_init__(self) -> None:
        if self.tensor_parallel_size != 1:
            raise SetupError(
                "--tensor-parallel-size takes only 1: a worker runs on one GPU. "
                "To use more GPUs, raise --prefill and --decode."
            )


class FleetOptions(Struct, frozen=True, kw_only=True):
    """The workers that `baton serve` starts."""

    prefill: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Prefill workers. Default: 1 with two GPUs or more, else 0."),
    ] = None
    decode: Annotated[int, Meta(ge=1, description="Decode workers.")] = 1
    max_restarts: Annotated[
        int, Meta(ge=0, description="Most restarts of one worker within five minutes.")
    ] = 5


class VerifyOptions(Struct, frozen=True, kw_only=True):
    url: Annotated[
        str | None, Meta(description="A running server to check. Default: start one for the check.")
    ] = None
    api_key: Annotated[str | None, Meta(description="The key of the server at --url.")] = None
    reference_device: Annotated[
        str, Meta(description="Where `transformers` runs: `cpu`, `cuda` or `cuda:N`.")
    ] = "cpu"
