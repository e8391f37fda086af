"""A router's settings. Each field is also a command-line flag, with its description as the help."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.options import ModelOptions
from baton_router.api.options import ApiOptions

Policy = Literal["checkpoints", "pages-only", "round-robin"]


class RouterOptions(Struct, frozen=True, kw_only=True):
    """How a router finds workers, places requests and rides out faults."""

    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The port of the HTTP API.")] = 8000
    redis: Annotated[str | None, Meta(description="The URL of the fleet's Redis.")] = None
    fleet_token: Annotated[
        str, Meta(description="The secret that routers and peers must show to give commands.")
    ] = ""
    workers: Annotated[
        tuple[str, ...], Meta(description="A worker's host:port, for a fleet without Redis.")
    ] = ()
    routing_policy: Annotated[
        Policy, Meta(description="How to place requests. The last two are baselines.")
    ] = "checkpoints"
    local_prefill_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(
            description="A decode worker prefills up to this many uncached tokens itself. "
            "0 always hands off. Default: by estimated time."
        ),
    ] = None
    max_queued_requests: Annotated[
        int, Meta(ge=1, description="Answer 429 while this many sequences wait to begin decoding.")
    ] = 1024
    max_running_choices: Annotated[
        int,
        Meta(
            ge=1, description="Most of one request's choices that run at once, per decode worker."
        ),
    ] = 64
    max_retries: Annotated[
        int, Meta(ge=0, description="How many workers may be lost while they run one sequence.")
    ] = 2
    worker_timeout: Annotated[
        float, Meta(ge=1, description="Seconds of silence after which a worker counts as lost.")
    ] = 5.0
    no_worker_timeout: Annotated[
        float, Meta(ge=0, description="Seconds that a request waits for a decode worker to exist.")
    ] = 30.0
    drain_timeout: Annotated[
        float, Meta(ge=0, description="Seconds that running streams get to finish after SIGTERM.")
    ] = 60.0
    store_responses: Annotated[
        bool, Meta(description="Keep the replies of /v1/responses: in Redis, or else in memory.")
    ] = True
    stored_response_ttl: Annotated[
        float, Meta(ge=1, le=2**31, description="Seconds that a stored response is kept.")
    ] = 86400.0
    max_stored_bytes: Annotated[
        int, Meta(ge=2**16, description="Room for all stored responses. The oldest give way.")
    ] = 2**28


class ModelSettings(Struct, frozen=True):
    """One of a router's models. What concerns the whole router is the same in all of them."""

    model: ModelOptions
    api: ApiOptions
    router: RouterOptions

    @property
    def names(self) -> tuple[str, ...]:
        return self.api.served_model_name or (self.model.model,)
