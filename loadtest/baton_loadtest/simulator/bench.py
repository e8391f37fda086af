"""Times an engine's steps of each kind and size, for a profile."""

import random
from collections.abc import Callable, Iterator
from itertools import count, pairwise
from time import perf_counter

import torch

from baton.cache.memory import Memory
from baton.engine.calibration import fixed_drafting
from baton.engine.loop import Engine
from baton.errors import SetupError
from baton.protocol.messages import Failed, Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.drafting import Drafting
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import JOURNAL_STEPS, Sampled, Step
from baton_loadtest.simulator.profile import StepTime, Work

ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CONTEXTS = (200, 2500, 20_000)
DRAFTED_ROWS = (1, 4, 16, 32, 64, 128, 256)
DRAFT_CHANCE = 0.7  # accepted drafts fill the journals, so the slots are written more often
CHUNK_TOKENS = (16, 96, 224, 448, 896, 1536, 2304, 3072, 6144, 12_288)
MIXED_ROWS = (6, 40, 120)
MIXED_TOKENS = (200, 800, 1900, 5000)
LONG_PROMPT = 72_000
REPEATS = 5
SLOW_STEP_S = 0.5  # a series stops growing here, which keeps a CPU's profile short


class _TimedScheduler(Scheduler):
    def __init__(self, memory: Memory, seats: int, budget: int, drafting: Drafting | None) -> None:
        super().__init__(memory, seats, budget, drafting)
        self.confirmed: list[tuple[Step, float]] = []

    def confirm(self, step: Step, results: list[Sampled]) -> None:
        super().confirm(step, results)
        self.confirmed.append((step, perf_counter()))
        for _, item in self.outbox:
            if isinstance(item, Failed):
                raise SetupError(f"A step failed, so its time means nothing: {item.reason}.")
        self.outbox.clear()


class Bench:
    """Each series of steps runs on a scheduler of its own, which starts with empty pools."""

    def __init__(self, engine: Engine) -> None:
        self.steps: list[StepTime] = []
        self.lone_steps: list[StepTime] = []
        self.drafted_steps: list[StepTime] = []
        self._engine = engine
        self._sizes = engine.runner.sizes
        self._layout = engine.scheduler.memory.layout
        self._vocab = range(engine.runner.model.vocab)
        self._names = map(str, count())
        self._most = min(self._sizes.prefill_tokens, self._sizes.max_model_len - 1)

    def time_prefills(self) -> None:
        for tokens in [*(size for size in CHUNK_TOKENS if size < self._most), self._most]:
            self._begin(tokens, prompts=[tokens] * REPEATS)
            self._keep(self._run(), chunks=1)
            lone = []
            for _ in range(REPEATS):
                self._begin(tokens, prompts=[tokens])
                lone += self._run()
            self.lone_steps.append(_typical(lone))
            if self.lone_steps[-1].seconds > SLOW_STEP_S:
                self._most = tokens
                break
        for chunks in (3, 6):
            tokens = self._most // 8 or 1
            self._begin(tokens * chunks, prompts=[tokens] * chunks * REPEATS)
            self._keep(self._run(), chunks=chunks)

    def time_long_prompt(self) -> None:
        """Chunks late in a prompt. What precedes them is not computed, only zeroed."""
        for history in (LONG_PROMPT // 9, LONG_PROMPT // 3, LONG_PROMPT):
            for tokens in {self._most // 32 or 1, self._most // 4 or 1, self._most}:
                rest = min(REPEATS * tokens, self._sizes.max_model_len // 2)
                before = min(history, self._sizes.max_model_len - rest - 2)
                self._begin(tokens)
                if sequence := self._seat(before, rest, max_tokens=1):
                    sequence.prefill_end = len(sequence.tokens)
                    self._keep(self._run(), chunks=1)
            if self.steps[-1].seconds > SLOW_STEP_S:
                break

    def time_decodes(self) -> None:
        self.steps += self._time_rows(ROWS, lambda rows: 0)

    def time_drafts(self, drafting: Drafting) -> None:
        """With one draft for each row, and with as many as it may have."""
        self.drafted_steps += self._time_rows(DRAFTED_ROWS, lambda rows: 1)
        self.drafted_steps += self._time_rows(
            DRAFTED_ROWS, lambda rows: min(drafting.most, drafting.budget // rows)
        )

    def _time_rows(
        self, sizes: tuple[int, ...], drafts: Callable[[int], int]
    ) -> Iterator[StepTime]:
        seats = self._sizes.seats
        for context in sorted({min(size, self._sizes.max_model_len // 2) for size in CONTEXTS}):
            for rows in [*(size for size in sizes if size < seats), seats]:
                if not (timing := self._time_decode(rows, context, drafts(rows))):
                    break
                yield timing
                if timing.seconds > SLOW_STEP_S / 4:
                    break

    def _time_decode(self, rows: int, context: int, drafts: int) -> StepTime | None:
        reply = (4 if self._engine.overlap else 1) * JOURNAL_STEPS + 2 + 4 * drafts
        self._begin(self._most, drafting=fixed_drafting(self._engine, rows, drafts, DRAFT_CHANCE))
        if not all(self._seat(context, 1, reply) for _ in range(rows)):
            return None
        whole = [t for t in self._run() if (t.work.rows, t.work.drafts) == (rows, rows * drafts)]
        if not (timings := whole[1:-1]):
            return None
        # The mean, because the slots too are written once in JOURNAL_STEPS tokens.
        seconds = sum(timing.seconds for timing in timings) / len(timings)
        return StepTime(timings[len(timings) // 2].work, round(seconds, 6))

    def time_mixed(self) -> None:
        context = min(CONTEXTS[1], self._sizes.max_model_len // 2)
        for rows in (size for size in MIXED_ROWS if size + 2 <= self._sizes.seats):
            for tokens in (size for size in MIXED_TOKENS if size <= self._most):
                self._begin(tokens, prompts=[tokens] * REPEATS)
                if not all(self._seat(context, 1, REPEATS) for _ in range(rows)):
                    return
                self._keep(self._run(), chunks=1)
                if self.steps[-1].seconds > SLOW_STEP_S:
                    return

    def _begin(
        self, budget: int, prompts: list[int] | None = None, drafting: Drafting | None = None
    ) -> None:
        memory = Memory(self._layout, self._sizes.pages, self._sizes.slots)
        self._scheduler = _TimedScheduler(memory, self._sizes.seats, budget, drafting)
        self._engine.scheduler = self._scheduler
        for length in prompts or ():
            self._scheduler.add(self._sequence(0, length, max_tokens=1))

    def _sequence(self, blank: int, fresh: int, max_tokens: int) -> Sequence:
        name = next(self._names)
        job = Job(
            request=name,
            attempt=0,
            tokens=pack([0]) * blank + pack(random.choices(self._vocab, k=fresh)),
            prompt_len=blank + fresh,
            sampling=Sampling(max_tokens=max_tokens, temperature=0),
            salt=name,
        )
        return Sequence(job, router="")

    def _seat(self, computed: int, fresh: int, max_tokens: int) -> Sequence | None:
        """A sequence that seems to have arrived from a peer, if there is room for it."""
        sequence = self._sequence(computed, fresh, max_tokens)
        room = computed + fresh + max_tokens
        if room > self._sizes.max_model_len or not self._scheduler.reserve(sequence, room, []):
            return None
        assert sequence.holding
        pools = self._engine.runner.pools
        pools.pages[sequence.holding.pages.tolist()] = 0
        pools.slots[sequence.holding.slot] = 0
        self._scheduler.activate(sequence)
        sequence.launched = sequence.computed = sequence.prefill_end = computed
        return sequence

    def _run(self) -> list[StepTime]:
        if self._engine.runner.device.type == "cuda":
            torch.cuda.synchronize()
        start = perf_counter()
        while self._engine.step():
            pass
        ends = [(Step(), start), *self._scheduler.confirmed]
        return [
            StepTime(Work.of(step), end - before)
            for (_, before), (step, end) in pairwise(ends)
            if step.decodes or step.chunks
        ]

    def _keep(self, timings: list[StepTime], chunks: int) -> None:
        """Only steps with a like one on either side are timed apart from the host's launching."""
        alike = [timing for timing in timings if timing.work.chunks == chunks]
        if alike:
            self.steps.append(_typical(alike[1:-1] or alike))


def _typical(timings: list[StepTime]) -> StepTime:
    middle = sorted(timings, key=lambda timing: timing.seconds)[len(timings) // 2]
    return StepTime(middle.work, round(middle.seconds, 6))
