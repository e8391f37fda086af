"""The planner's settings. Each field is also a flag, with its description as the help."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from baton.errors import SetupError


class PolicyOptions(Struct, frozen=True, kw_only=True):
    ttft: Annotated[float, Meta(gt=0, description="The target time to first token, in s.")] = 2.0
    tpot: Annotated[float, Meta(gt=0, description="The target time per token, in s.")] = 0.05
    percentile: Annotated[
        float, Meta(gt=0, lt=100, description="The share of requests that should meet them.")
    ] = 99.0
    min_prefill: Annotated[int, Meta(ge=0, description="Fewest prefill workers.")] = 1
    max_prefill: Annotated[int, Meta(ge=0, description="Most prefill workers.")] = 4
    min_decode: Annotated[int, Meta(ge=1, description="Fewest decode workers.")] = 1
    max_decode: Annotated[int, Meta(ge=1, description="Most decode workers.")] = 4
    interval: Annotated[float, Meta(gt=0, description="Seconds between two readings.")] = 10.0
    window: Annotated[float, Meta(gt=0, description="Seconds of readings in a decision.")] = 60.0
    scale_down_delay: Annotated[
        float, Meta(ge=0, description="Seconds for which a pool must be too large, to shrink.")
    ] = 300.0

    def __post_init__(self) -> None:
        if self.min_prefill > self.max_prefill:
            raise SetupError("--min-prefill is over --max-prefill.")
        if self.min_decode > self.max_decode:
            raise SetupError("--min-decode is over --max-decode.")
        if self.window < self.interval:
            raise SetupError("--window is under --interval.")


class ClusterOptions(Struct, frozen=True, kw_only=True):
    routers: Annotated[
        tuple[str, ...],
        Meta(description="A router's host:port. A name with several addresses stands for all."),
    ] = ("baton-routers:8000",)
    namespace: Annotated[str, Meta(description="Where the Deployments are.")] = "default"
    prefill_deployment: Annotated[str, Meta(description="The prefill pool.")] = "baton-prefill"
    decode_deployment: Annotated[str, Meta(description="The decode pool.")] = "baton-decode"
    dry_run: Annotated[bool, Meta(description="Log decisions, and change nothing.")] = False

    def __post_init__(self) -> None:
        for address in self.routers:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536) or "/" in host:
                raise SetupError(f"--routers takes host:port, not {address!r}.")


class PlannedModel(Struct, frozen=True):
    """One model's pools. `routers` and `interval` are the same in all."""

    name: str  # in the routers' `model` label. Empty if they have one model
    cluster: ClusterOptions
    policy: PolicyOptions


def check_distinct(models: Sequence[PlannedModel]) -> None:
    """Two policies would fight over one Deployment."""
    uses = Counter(f"the model {model.name}" for model in models)
    for cluster in (model.cluster for model in models):
        for name in cluster.prefill_deployment, cluster.decode_deployment:
            uses[f"the Deployment {cluster.namespace}/{name}"] += 1
    if repeated := [what for what, count in uses.items() if count > 1]:
        raise SetupError(
            f"The planner is given {repeated[0]} twice: each model needs a prefill-deployment "
            "and a decode-deployment of its own."
        )
