"""One step, as the scheduler plans it and the engine runs it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.cache.memory import Holding
from baton.protocol.messages import Logprobs
from baton.scheduler.sequence import Sequence

# The scan's rounds: round k takes the k-th segment of every chunk.
MAX_SEGMENTS = 3
JOURNAL_STEPS = 16  # a decoding sequence's slot is written once in up to this many tokens
MAX_STOP_TOKENS = 8  # that the device watches for among a row's drafts


class Segment(NamedTuple):
    length: int
    read: int | None  # None starts from the zero state
    write: int


@dataclass(slots=True)
class Chunk:
    """Tokens `start` to `end` of a sequence's prefill."""

    sequence: Sequence
    start: int
    end: int
    segments: list[Segment] = field(default_factory=list)
    checkpoints: list[tuple[int, int]] = field(default_factory=list)  # (position, slot)


class Drafts(NamedTuple):
    """Guesses at a sequence's next tokens, which a step takes in behind its newest one."""

    length: int
    tokens: tuple[int, ...] = ()  # empty if the device chooses them
    kind: Hashable = None  # drafts of one kind are about equally likely to be accepted
    forced: int = -1  # for timing: accept so many, right or wrong

    def first(self, length: int) -> "Drafts":
        if length >= self.length:
            return self
        return Drafts(length, self.tokens[:length], self.kind, min(self.forced, length))


NO_DRAFTS = Drafts(0)


class Decode(NamedTuple):
    """If it is `unsure`, the device takes the drafts just rejected off its two numbers."""

    sequence: Sequence
    position: int  # of the first token that it takes in
    journaled: int  # tokens in its journal when it runs
    unsure: bool = False  # its step before has drafts, and is in flight
    drafts: Drafts = NO_DRAFTS


class Settle(NamedTuple):
    seat: int
    slot: int
    journaled: int
    unsure: bool = False  # as for Decode


@dataclass(slots=True)
class Step:
    """Its parts run in the order of its fields."""

    settles: list[Settle] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to)
    decodes: list[Decode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    pins: list[Holding] = field(default_factory=list)  # released once the step is confirmed

    def sequences(self) -> list[Sequence]:
        """In the order of the step's results."""
        return [decode.sequence for decode in self.decodes] + [c.sequence for c in self.chunks]

    @property
    def drafts(self) -> int:
        return sum([decode.drafts.length for decode in self.decodes])

    @property
    def decode_tokens(self) -> int:
        return len(self.decodes) + self.drafts

    @property
    def head_passes(self) -> int:
        """Of the draft head: one for each draft that the device chooses, for all rows at once."""
        return max([d.drafts.length for d in self.decodes if not d.drafts.tokens], default=0)

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)


@dataclass(slots=True)
class Sampled:
    """A row's result: a token, and one more for each accepted draft. An error is about the last.

    The token of a chunk that stops short of its prefill's end is dropped.
    """

    tokens: list[int]
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    bad_request: bool = False  # the error is the request's own fault
