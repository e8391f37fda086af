"""One step, as the scheduler plans it and the engine runs it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from baton.cache.memory import Holding
from baton.protocol.messages import Logprobs
from baton.scheduler.sequence import Sequence

# The scan's rounds: round k takes the k-th segment of every chunk.
MAX_SEGMENTS = 3
JOURNAL_STEPS = 16  # a decoding sequence's slot is written once in this many steps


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


class Decode(NamedTuple):
    sequence: Sequence
    position: int  # of the token that it takes in
    unsettled: int  # decode steps before this one since its slot was exact

    @property
    def journaled(self) -> int:
        """The steps in its journal when it runs, since a full one is folded first."""
        return self.unsettled % JOURNAL_STEPS


class Settle(NamedTuple):
    seat: int
    slot: int
    unsettled: int


@dataclass(slots=True)
class Step:
    """Its parts run in the order of its fields."""

    settles: list[Settle] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to)
    decodes: list[Decode] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    pins: list[Holding] = field(default_factory=list)  # released once the step is confirmed

    def rows(self) -> list[tuple[Sequence, int]]:
        """Each sequence with the length it reaches, in the order of the step's results."""
        rows = [(decode.sequence, decode.position + 1) for decode in self.decodes]
        return rows + [(chunk.sequence, chunk.end) for chunk in self.chunks]

    def journals_due(self) -> list[tuple[int, int, int]]:
        """(seat, slot, steps) of each journal to fold first: those asked for, and the full ones."""
        due = [(seat, slot, (steps - 1) % JOURNAL_STEPS + 1) for seat, slot, steps in self.settles]
        return due + [
            (sequence.seat, sequence.holding.slot, JOURNAL_STEPS)
            for sequence, _, steps in self.decodes
            if steps and not steps % JOURNAL_STEPS and sequence.holding
        ]

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)


@dataclass(slots=True)
class Sampled:
    """A row's result. The tokens of a chunk that stops short of its prefill's end are dropped."""

    tokens: list[int]
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    bad_request: bool = False  # the error is the request's own fault
