"""Which requests to send and when, for a server and for the simulator alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from random import Random
from typing import Any

from baton.errors import SetupError
from baton_loadtest.lengths import Lengths
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.traces import BLOCK_TOKENS, Traced, read_prompts, read_trace

DEFAULT_REQUESTS = 100
DEFAULT_CLIENTS = 8
_MADE_UP = ("input_tokens", "turns", "prefix_tokens", "prefixes", "history", "think_time")

Piece = tuple[str, int]  # a name and a length: pieces of one name begin with the same tokens


@dataclass(frozen=True, slots=True)
class Turn:
    output_tokens: int
    pieces: tuple[Piece, ...] = ()  # what it adds to the conversation
    think_s: float = 0.0  # between the reply before and this request
    body: dict[str, Any] | None = None  # a real prompt, in place of pieces


@dataclass(frozen=True, slots=True)
class Conversation:
    at: float  # when it begins, in an open loop
    turns: list[Turn]
    prefix: tuple[Piece, ...] = ()


class Workload:
    """Iterating gives the same conversations each time, in the order of their starts."""

    def __init__(self, options: WorkloadOptions) -> None:
        _refuse_conflicts(options)
        self.options = options
        self.keeps_replies = options.history == "kept"
        self._inputs = Lengths.parse("--input-tokens", options.input_tokens or "1024")
        self._outputs = Lengths.parse("--output-tokens", options.output_tokens or "128")
        self._turns = Lengths.parse("--turns", options.turns or "1")
        self._trace = read_trace(Path(options.trace)) if options.trace else []
        self._prompts = read_prompts(Path(options.prompts)) if options.prompts else []

        in_file = len(self._trace) * (options.copies or 1) or len(self._prompts)
        self.limit = options.num_prompts or in_file or (0 if options.duration else DEFAULT_REQUESTS)
        self.limit = min(self.limit, in_file or self.limit)  # 0 where only time bounds the run
        self.rate = options.request_rate
        self.clients = options.concurrency or (0 if self.rate or self._trace else DEFAULT_CLIENTS)
        self._stretch = options.time_scale or 1.0
        if self._trace and not self.clients:
            span = self._arrivals()[self.limit - 1][0]
            if self.rate and span:
                self._stretch = (self.limit - 1) / span / self.rate
            self.rate = (self.limit - 1) / span / self._stretch if span else None

    def __iter__(self) -> Iterator[Conversation]:
        left, duration = self.limit, self.options.duration
        for conversation in self._replayed() if self._trace else self._drawn():
            if duration and not self.clients and conversation.at > duration:
                return
            if self.limit and len(conversation.turns) >= left:
                yield replace(conversation, turns=conversation.turns[:left])
                return
            left -= len(conversation.turns)
            yield conversation

    def _scaled(self, tokens: int) -> int:
        return max(round(tokens * (self.options.length_scale or 1)), 1)

    def _drawn(self) -> Iterator[Conversation]:
        # Two generators, so that a change of rate changes no length.
        options, seed = self.options, self.options.seed or 0
        rng, clock = Random(f"lengths {seed}"), Random(f"times {seed}")
        at, shape = 0.0, options.burstiness or 1.0
        for number in count():
            prefix: tuple[Piece, ...] = ()
            if options.prefix_tokens:
                name = f"prefix {rng.randrange(options.prefixes or 1)}"
                prefix = ((name, self._scaled(options.prefix_tokens)),)
            turns = [self._turn(number, index, rng) for index in range(self._turns.draw(rng))]
            yield Conversation(at, turns, prefix)
            if self.rate:
                at += clock.gammavariate(shape, self._turns.mean / self.rate / shape)

    def _turn(self, number: int, index: int, rng: Random) -> Turn:
        output = self._outputs.draw(rng)
        if self._prompts:
            prompt = self._prompts[number]
            return Turn(self._scaled(prompt.max_tokens or output), body=prompt.body)
        piece = f"turn {number}.{index}", self._scaled(self._inputs.draw(rng))
        think_s = rng.expovariate(1) * (self.options.think_time or 0) * self._stretch
        return Turn(self._scaled(output), (piece,), think_s if index else 0.0)

    def _arrivals(self) -> list[tuple[float, int, int]]:
        """(time, copy, index). Copies are shifted apart, so that their bursts do not coincide."""
        times = [traced.at for traced in self._trace]
        ticks = sorted(later - earlier for earlier, later in pairwise(times) if later > earlier)
        copies = self.options.copies or 1
        shift = ticks[len(ticks) // 2] / copies if ticks else 0.0
        return sorted(
            (at + copy * shift, copy, index)
            for copy in range(copies)
            for index, at in enumerate(times)
        )

    def _replayed(self) -> Iterator[Conversation]:
        for at, copy, index in self._arrivals():
            traced = self._trace[index]
            turn = Turn(self._scaled(traced.output_tokens), self._pieces(traced, copy, index))
            yield Conversation(at * self._stretch, [turn])

    def _pieces(self, traced: Traced, copy: int, index: int) -> tuple[Piece, ...]:
        total, scale = self._scaled(traced.input_tokens), self.options.length_scale or 1
        names = [f"block {copy}.{block}" for block in traced.blocks] + [f"rest {copy}.{index}"]
        bounds = [min(round(n * BLOCK_TOKENS * scale), total) for n in range(len(names))] + [total]
        spans = zip(names, pairwise(bounds), strict=True)
        return tuple((name, end - start) for name, (start, end) in spans if end > start)


def _refuse_conflicts(options: WorkloadOptions) -> None:
    """A setting that would have no effect is a mistake, which the figures would hide."""
    excluded = {
        "trace": ("prompts", "output_tokens", "burstiness", *_MADE_UP),
        "prompts": ("time_scale", *_MADE_UP),
        "concurrency": ("request_rate", "burstiness"),
    }
    needed = {"copies": "trace", "burstiness": "request_rate", "prefixes": "prefix_tokens"}
    given = {name for name in options.__struct_fields__ if getattr(options, name) is not None}
    for name, others in excluded.items():
        for other in given.intersection(others) if name in given else ():
            raise SetupError(f"{_flag(name)} and {_flag(other)} do not go together: drop one.")
    for name, other in needed.items():
        if name in given and other not in given:
            raise SetupError(f"{_flag(name)} has no effect without {_flag(other)}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
