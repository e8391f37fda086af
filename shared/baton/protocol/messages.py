"""What routers and workers say to each other. `peers` has what workers say among themselves.

A position counts tokens from the start of the prompt. Fields of type `bytes` that hold tokens are
packed by `baton.protocol.tokens`. A new field needs a default, so that an older peer still fits.
"""

from typing import Literal

from msgspec import Struct

from baton.protocol.adapters import AdapterReport, KeepAdapters, ReadAdapter
from baton.protocol.images import Image

VERSION = 1

Role = Literal["prefill", "decode"]
Finish = Literal["stop", "length"]
Tier = Literal["host", "disk"]  # of the cache, below the device
TIERS: tuple[Tier, ...] = ("host", "disk")


class ThinkingBudget(Struct, frozen=True):
    """After `tokens` of reasoning, the `closer` comes as soon as the other rules allow it."""

    tokens: int
    closer: int
    opener: int | None = None  # if the prompt has not begun the reasoning, and the reply may


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a reply's tokens are chosen. With the tokens so far, this is all of a sampler's state."""

    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # any signed 64-bit value
    choice: int = 0  # which of a request's `n` replies this is; it enters the noise
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()  # with the model's end tokens, unless those are ignored
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many alternatives to report beside each sampled token
    prompt_logprobs: int | None = None  # likewise for the prompt, which then skips the cache
    grammar: str | None = None  # an llguidance grammar
    grammar_after: int | None = None  # the grammar holds once the reply has had this token
    allowed_token_ids: bytes = b""  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that a reply never completes
    thinking_budget: ThinkingBudget | None = None


# Fields of Sampling that some workers are too old for. Add every new one that changes a reply.
FEATURES = ("allowed_token_ids", "bad_words", "thinking_budget")


class Claim(Struct, frozen=True, omit_defaults=True):
    """What a request is owed when it competes. It changes no reply, so older workers ignore it."""

    tenant: str = ""  # empty on a server without tenants
    weight: float = 1.0
    priority: int = 0  # lower is sooner


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to generate. A resumed one has more `tokens` than `prompt_len`."""

    request: str  # unique in the fleet: each of a client's `n` choices has its own
    attempt: int  # raised by the router when it starts the sequence anew; a handoff keeps it
    tokens: bytes
    prompt_len: int
    sampling: Sampling
    salt: str = ""
    adapter: str = ""  # the digest of its LoRA adapter, which `salt` has too: see `adapters`
    hints: tuple[int, ...] = ()  # positions where later prompts are likely to branch off
    images: tuple[Image, ...] = ()  # in order; `tokens` has their own ids in their places
    # The same for all choices of a request that has several. They have the same images and rules
    # for their logits, and take turns with other requests.
    group: str = ""
    claim: Claim = Claim()
    omits: Literal["nothing", "shared", "shared and prompt"] = "nothing"  # see `sharing`


class Peer(Struct, frozen=True):
    """A worker to hand off to. Another worker that answers at the address is refused."""

    id: str
    address: str  # host:port


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What never changes on one connection. Only `role` changes while the worker lives."""

    id: str
    role: Role
    pid: int
    address: str
    fingerprint: dict[str, str]  # a reply goes on only where every field is equal
    max_model_len: int  # may be below the model's limit, where the page pool is small
    max_num_seqs: int
    page_tokens: int
    page_bytes: int
    slot_bytes: int  # 0 for a model with attention only: it resumes from any cached position
    prefix_caching: bool
    can_hand_off: bool  # false without NIXL
    model: str = ""  # the Hub id or folder that it was started with
    identity: dict[str, str] = {}  # of its model: see `baton.loading.identity`
    features: tuple[str, ...] = ()  # its FEATURES
    weight_bytes: int = 0  # in the memory of all its ranks
    draft_head: str = ""  # the cache's layout with the head's part, if it runs one
    names: tuple[str, ...] = ()  # its --served-model-name
    can_switch: bool = False  # it knows the command Switch
    can_reset: bool = False  # and ResetCache

    @property
    def pairing(self) -> dict[str, str]:
        """Workers exchange state only where every field is equal."""
        return self.fingerprint | ({"draft_head": self.draft_head} if self.draft_head else {})


class Hello(Struct, tag=True):
    """The first message on every connection to a worker. It is answered by Welcome or Refusal."""

    version: int
    token: str
    sender: str  # the id that the router or worker made at its start
    kind: Literal["router", "worker"]
    checks_names: bool = False  # it uses a worker only for the model that the worker names
    knows_tiers: bool = False  # it reads `Update.tiers`


class Welcome(Struct, tag=True):
    """To a router, it is followed by an Update that lists the whole cache."""

    worker: WorkerInfo
    restores_jobs: bool = False  # a job may omit what it shares with an earlier one


class Refusal(Struct, tag=True):
    reason: str


# From a router to a worker.


class Generate(Struct, tag=True):
    """Run a job. With `decode`, sample one token and then hand the sequence to that peer."""

    job: Job
    decode: Peer | None = None


class Cancel(Struct, tag=True):
    """Drop this attempt, in whatever state it is. An unknown one is ignored. There is no answer."""

    request: str
    attempt: int


class Migrate(Struct, tag=True):
    """Hand a running sequence to `peer`. The peer sends Adopted, or else this worker Stayed."""

    request: str
    attempt: int
    peer: Peer


class Push(Struct, tag=True):
    """Copy the deepest resumable prefix of `tokens` to the cache of `peer`. Answered by Pushed."""

    id: int
    tokens: bytes
    salt: str
    peer: Peer


class Checksum(Struct, tag=True):
    """Hash the deepest resumable prefix of `tokens`. Only `baton doctor` asks."""

    tokens: bytes
    salt: str


class Drain(Struct, tag=True):
    """Take nothing new and exit once empty, as on SIGTERM."""


class Switch(Struct, tag=True):
    """Drain but keep the cache, then hang up on every router and welcome them in this role."""

    role: Role


class PushPrefixes(Struct, tag="Bequeath"):
    """Tell a draining worker where to push its most valuable prefixes. The first one counts."""

    peer: Peer


class ResetCache(Struct, tag=True):
    """Forget every prefix, in every tier. Answered by CacheReset."""

    id: int


class Ping(Struct, tag=True, omit_defaults=True):
    """Sent every HEARTBEAT_S. A worker drops a router, and its sequences, that stays silent."""

    forget: tuple[str, ...] = ()  # groups whose next job, if one comes, will omit nothing


HEARTBEAT_S = 0.5
ROUTER_SILENCE_S = 30.0

Command = (
    Generate
    | Cancel
    | Migrate
    | Push
    | Checksum
    | Drain
    | Switch
    | PushPrefixes
    | ResetCache
    | Ping
    | ReadAdapter
    | KeepAdapters
)


# From a worker to a router.


class Logprobs(Struct, array_like=True):
    """Of one position, from the model's own logits: before penalties, masks and temperature."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]
    rank: int = 0  # of the token itself, from 1. 0 from a worker that does not count it


class Output(Struct, array_like=True):
    """Sampled tokens. Across a handoff they come from two workers, so perhaps out of order."""

    request: str
    attempt: int
    position: int  # of the first of `tokens`
    tokens: list[int]  # a stop token is included
    logprobs: list[Logprobs] | None = None
    finish: Finish | None = None


class Started(Struct, tag=True):
    """The worker began to prefill. Sent once for each Generate, before its first Output."""

    request: str
    attempt: int
    cached_tokens: int


class PromptScored(Struct, tag=True):
    """Logprobs of the prompt's tokens from the second on. Sent before the first Output."""

    request: str
    attempt: int
    logprobs: list[Logprobs]


class Adopted(Struct, tag=True):
    """This worker committed a handoff and runs the sequence from now on."""

    request: str
    attempt: int
    position: int  # of the first token that it will sample


class Stayed(Struct, tag=True):
    """A Migrate failed, and the sequence goes on where it was."""

    request: str
    attempt: int
    reason: str


class Returned(Struct, tag=True):
    """The worker no longer has the sequence. The router may start another attempt."""

    request: str
    attempt: int
    cause: Literal["draining", "handoff"]
    reason: str


class Failed(Struct, tag=True):
    """The request cannot succeed anywhere: NaN logits, say, or a grammar that does not compile."""

    request: str
    attempt: int
    reason: str
    bad_request: bool = False
    overloaded: bool = False  # but this one may, later


class Pushed(Struct, tag=True):
    id: int
    ok: bool


class Checksummed(Struct, tag=True):
    tokens: int
    size: int  # in bytes
    digest: str
    heads: tuple[tuple[str, str], ...] = ()  # the name and the hash of each copy that differs

    def is_copy_of(self, source: "Checksummed") -> bool:
        """Ranks of unequal size may round their copies of a head differently. Any one will do."""
        same_heads = self.heads and dict(self.heads).keys() == dict(source.heads).keys()
        return self.digest == source.digest or bool(same_heads and {*self.heads} <= {*source.heads})


class CacheReset(Struct, tag=True):
    id: int
    ok: bool  # false if files could not be deleted


Notice = (
    Started
    | PromptScored
    | Adopted
    | Stayed
    | Returned
    | Failed
    | Pushed
    | Checksummed
    | CacheReset
)


class Cached(Struct, tag=True, array_like=True):
    """A new checkpoint, with all the pages before it: the tokens of `base`, then `tokens`."""

    id: int
    base: int  # a checkpoint that the worker holds at this point of the stream; 0 for none
    salt: str
    tokens: bytes


class Evicted(Struct, tag=True, array_like=True):
    """A checkpoint is gone, and so are the pages that led to no other."""

    id: int


CacheEvent = Cached | Evicted


class PoolCount(Struct, frozen=True, array_like=True):
    """What is none of free, cached and quarantined belongs to running sequences."""

    total: int
    free: int
    cached: int
    quarantined: int


class TierLoad(Struct, frozen=True):
    total_bytes: int
    used_bytes: int  # of a folder, by all the workers that share it
    loaded_tokens: int  # that it has spared the worker from computing, since the worker's start
    bytes_per_s: float  # measured, into the tier above. 0 until there is a measurement
    errors: int = 0


class Load(Struct, frozen=True, kw_only=True):
    running: int  # sequences that hold memory, arriving and leaving ones included
    waiting: int
    queued_tokens: int  # still to prefill, of running and waiting sequences
    pages: PoolCount
    slots: PoolCount
    prefilled_tokens: int  # since the worker's start, as are the next three
    received_bytes: int
    accepted_jobs: int  # Generate commands taken in, from all routers
    preemptions: int
    drafted_tokens: int = 0  # likewise
    accepted_tokens: int = 0
    # Measured rates; 0 until there is a measurement.
    prefill_tokens_per_s: float  # apart from `prefill_fixed_s`
    prefill_fixed_s: float = 0.0  # what a step costs however few tokens it has
    decode_step_s: float
    link_bytes_per_s: float  # of this worker's own writes
    tiers: dict[Tier, TierLoad] = {}
    draining: bool = False
    stalled: bool = False  # one step has taken longer than --stall-timeout


class Update(Struct, tag=True):
    """One for each step that concerns the router, and at least one every HEARTBEAT_S.

    Apply `adapters`, `cache` and `tiers`, then `notices`, then `outputs`.
    """

    load: Load
    cache: list[CacheEvent] = []
    notices: list[Notice] = []
    outputs: list[Output] = []
    adapters: AdapterReport | None = None
    # Apart from `cache`, where an older router would take them for the device's. Ids are by tier.
    tiers: dict[Tier, list[CacheEvent]] = {}


Report = Welcome | Refusal | Update
