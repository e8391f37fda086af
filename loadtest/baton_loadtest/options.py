"""The settings of `loadtest`, `plan` and `profile`. Each field is also a command-line flag."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton_router.options import Policy

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]


class WorkloadOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What to send and when. A scenario file has the same fields; None leaves one to it."""

    scenario: Annotated[
        str | None,
        Meta(description="A scenario file, or the name of a shipped one. Flags override it."),
    ] = None
    trace: Annotated[
        str | None, Meta(description="Replay a trace in Mooncake's or Azure's format.")
    ] = None
    prompts: Annotated[
        str | None, Meta(description="A JSONL file with `prompt` or `messages` on each line.")
    ] = None
    input_tokens: Annotated[
        str | None,
        Meta(
            description="New tokens in each prompt: N, LOW..HIGH or lognormal(MEDIAN,SIGMA). "
            "Default: 1024."
        ),
    ] = None
    output_tokens: Annotated[
        str | None, Meta(description="Tokens in each reply, in the same forms. Default: 128.")
    ] = None
    turns: Annotated[
        str | None,
        Meta(description="Requests in each conversation, in the same forms. Default: 1."),
    ] = None
    prefix_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=10_000_000)] | None,
        Meta(description="Length of a prefix that conversations share. Default: 0."),
    ] = None
    prefixes: Annotated[
        Count | None, Meta(description="How many different such prefixes there are. Default: 1.")
    ] = None
    history: Annotated[
        Literal["rewritten", "kept"] | None,
        Meta(
            description="Whether a turn rewrites the reply before it, as chat templates do, or "
            "keeps it, as a tool step does. Default: rewritten."
        ),
    ] = None
    think_time: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)] | None,
        Meta(description="Mean seconds between a reply and the next turn. Default: 0."),
    ] = None
    request_rate: Annotated[
        Positive | None,
        Meta(description="Open loop: mean requests a second. A trace is sped up or slowed to it."),
    ] = None
    burstiness: Annotated[
        Positive | None,
        Meta(description="The gamma shape of arrivals: 1 is Poisson, less is bursty. Default: 1."),
    ] = None
    concurrency: Annotated[
        Count | None,
        Meta(description="Closed loop: this many clients. Default, with no rate or trace: 8."),
    ] = None
    num_prompts: Annotated[
        Count | None, Meta(description="Most requests in a run. Default: a whole file, or 100.")
    ] = None
    duration: Annotated[
        Positive | None, Meta(description="Send no request after this many seconds.")
    ] = None
    length_scale: Annotated[
        Annotated[float, Meta(gt=0, le=100)] | None,
        Meta(description="Multiply all lengths by this: 0.02 suits a CPU."),
    ] = None
    time_scale: Annotated[
        Positive | None, Meta(description="Multiply a trace's times, and think times, by this.")
    ] = None
    copies: Annotated[
        Annotated[int, Meta(ge=1, le=1000)] | None,
        Meta(description="Replay this many copies of a trace at once, as from separate tenants."),
    ] = None
    seed: Annotated[
        int | None,
        Meta(description="Of lengths and times. Tokens are new on every run. Default: 0."),
    ] = None
    slo: Annotated[
        str | None, Meta(description="What must hold, such as 'ttft_p99<500ms,tpot_p99<30ms'.")
    ] = None


class ServerOptions(Struct, frozen=True, kw_only=True):
    url: Annotated[str, Meta(description="An OpenAI-compatible server: http://HOST:PORT.")]
    model: Annotated[
        str | None, Meta(description="The model to ask for. Default: the server's first.")
    ] = None
    api_key: Annotated[str | None, Meta(description="The server's key.")] = None
    endpoint: Annotated[
        Literal["completions", "chat"],
        Meta(description="Made-up prompts go as token ids to the first, as words to the second."),
    ] = "completions"
    vocab: Annotated[
        int, Meta(ge=16, le=65536, description="Made-up prompts use token ids below this.")
    ] = 30000
    extensions: Annotated[
        bool, Meta(description="Send vLLM's fields ignore_eos, return_token_ids and cache_salt.")
    ] = True
    extra_body: Annotated[
        str | None, Meta(description="A JSON object whose fields go into every request.")
    ] = None
    timeout: Annotated[
        Positive, Meta(description="Seconds after which a request counts as failed.")
    ] = 600.0


class RunOptions(Struct, frozen=True, kw_only=True):
    sweep: Annotated[bool, Meta(description="Find the highest rate that holds the SLO.")] = False
    name: Annotated[str | None, Meta(description="What reports call this run.")] = None
    json: Annotated[str | None, Meta(description="Write a JSON report to this file.")] = None
    html: Annotated[str | None, Meta(description="Write an HTML report to this file.")] = None
    compare: Annotated[
        tuple[str, ...], Meta(description="An earlier JSON report, to show beside this run.")
    ] = ()


class WorkerModelOptions(Struct, frozen=True, kw_only=True):
    """What simulated workers and their router are like."""

    profile: Annotated[
        str, Meta(description="A file from `baton profile`, or the name of a shipped profile.")
    ]
    link_gb_per_s: Annotated[
        Positive, Meta(description="Gigabytes a second that one worker can send to others.")
    ] = 25.0
    routing_policy: Annotated[Policy, Meta(description="As on the router.")] = "checkpoints"
    local_prefill_tokens: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="As on the router.")
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        Meta(description="Of decode workers. Default: the most that the SLO's gap or TPOT allows."),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None, Meta(description="Each worker's page pool. Default: as profiled.")
    ] = None
    state_slots: Annotated[
        Count | None, Meta(description="Each worker's slots. Default: as profiled.")
    ] = None
    kv_offloading_size: Annotated[
        float,
        Meta(ge=0, le=2**16, description="GiB of host memory for each worker's prefix cache."),
    ] = 0.0
    host_gb_per_s: Annotated[
        Positive, Meta(description="Gigabytes a second between a GPU and host memory, each way.")
    ] = 25.0
    disk_cache_size: Annotated[
        float, Meta(ge=0, le=2**16, description="GiB of a disk cache that all workers share.")
    ] = 0.0
    disk_gb_per_s: Annotated[
        Positive, Meta(description="Gigabytes a second that the disk reads, and that it writes.")
    ] = 3.0
    acceptance_length: Annotated[
        Annotated[float, Meta(ge=1)] | None,
        Meta(
            description="Speculate: the mean tokens that a sequence gains in a step with all the "
            "drafts that were profiled. Default: no drafts."
        ),
    ] = None


class PlanOptions(Struct, frozen=True, kw_only=True):
    prefill: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="With --decode: the prefill workers of that fleet. Default: 0."),
    ] = None
    decode: Annotated[
        Count | None, Meta(description="Simulate one fleet, with this many decode workers.")
    ] = None
    max_workers: Annotated[Count, Meta(description="The largest fleet to consider.")] = 256


class ProfileOptions(Struct, frozen=True, kw_only=True):
    output: Annotated[str, Meta(description="The file to write.")] = "profile.json"
    url: Annotated[
        str | None,
        Meta(
            description="An idle server of MODEL with one worker: load nothing, and add the time "
            "that its requests spend outside steps to the profile at --output."
        ),
    ] = None
    api_key: Annotated[str | None, Meta(description="The key of the server at --url.")] = None
