"""One request's tokens, memory and progress on one worker."""

from array import array
from collections.abc import Container
from enum import Enum, auto
from typing import Any, NamedTuple

from baton.cache.fetch import Fetch
from baton.cache.memory import Holding
from baton.protocol.messages import Finish, Job
from baton.protocol.tokens import unpack


class Phase(Enum):
    WAITING = auto()  # for memory and a share of a step
    RUNNING = auto()
    PARKED = auto()  # holds its memory but runs no more, because it is being handed off
    ARRIVING = auto()  # holds memory that a peer is filling
    ENDED = auto()


class Level(NamedTuple):
    """Sequences that have the same one are served in the order of their arrival."""

    priority: int
    tenant: str | None


class Sequence:
    """Progress is three lengths: `computed` <= `launched`, and the number of `tokens`.

    The newest token has not entered the pages or the slot yet. While the step that samples it is
    in flight it is not even known, and `launched` may pass the number of tokens. It counts drafts
    in flight as if all were accepted, and goes back by those that are not.
    """

    def __init__(self, job: Job, router: str, *, leaves: bool = False) -> None:
        self.job = job
        self.router = router
        self.leaves = leaves  # it parks after its first token
        self.phase = Phase.WAITING
        self.tokens: array[int] = unpack(job.tokens)
        self.launched = 0
        self.computed = 0
        self.prefill_end = len(self.tokens)  # later tokens go through the decode kernels
        self.found = 0  # while it waits: where its prefill seems likely to begin
        self.started = False  # the router has been told where its prefill began
        self.spoiled = False  # its state may hold NaN, and must not be cached

        self.level = Level(job.claim.priority, job.claim.tenant)  # it rises with a long wait
        self.number = 0  # in the order of arrival at this worker
        self.passed = 0  # later sequences that were given room before it
        self.preempted_at = 0  # its length when that last happened

        self.holding: Holding | None = None
        self.seat = 0  # its row in the device's per-sequence buffers
        self.adapter_place = 0  # where the device has its LoRA adapter, while it is seated
        self.resumes_from: Holding | None = None  # where its state is, while not in its own memory
        self.settled = self.prefill_end  # its journal has the tokens from here on
        self.marks: list[int] = []  # positions still to checkpoint, ascending
        self.marked = 0  # the deepest checkpoint that it resumed from or has launched
        self.awaits: tuple[Sequence, int] | None = None  # who is computing its prefix, to where
        self.fetch: Fetch | None = None  # of its prefix, from a tier
        self.fetches = 0  # since it began to wait
        self.repeats_from = 0  # how far back a lookup last found its newest tokens
        self.guessed: tuple[int, ...] = ()  # what it last offered
        self.processor: Any = None  # the sampler's own notes, which it can rebuild from the tokens

    @property
    def key(self) -> tuple[str, int]:
        return self.job.request, self.job.attempt

    @property
    def has_rivals(self) -> bool:
        """Whether another may come at any time that is to be served before it."""
        return bool(self.job.claim.tenant) or self.job.claim.priority > 0

    @property
    def in_flight(self) -> bool:
        return self.launched > self.computed

    @property
    def prefilling(self) -> bool:
        return self.phase is Phase.RUNNING and self.computed < self.prefill_end

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.job.prompt_len

    @property
    def scores_prompt(self) -> bool:
        return self.job.sampling.prompt_logprobs is not None and not self.generated

    def reach(self, start: int, encoded: Container[bytes]) -> int:
        """How far a prefill from `start` can go before it meets an image that is not encoded."""
        for image in self.job.images:
            if image.end > start and image.digest not in encoded:
                return max(image.start, start)
        return len(self.tokens)

    def packed(self, end: int | None = None) -> bytes:
        return self.tokens[:end].tobytes()

    def finish(self) -> Finish | None:
        """Why the newest token ends the reply, if it does."""
        sampling, generated = self.job.sampling, len(self.tokens) - self.job.prompt_len
        if self.tokens[-1] in sampling.stop_tokens and generated > sampling.min_tokens:
            return "stop"
        return "length" if generated >= sampling.max_tokens else None
