"""`baton profile`: times an engine's own steps, and what a server adds around them."""

import asyncio
import gc
import logging
import random
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from baton.cache.memory import Memory
from baton.engine.loop import Engine
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.protocol.messages import Failed, Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import JOURNAL_STEPS, Sampled, Step
from baton.worker.ranks.group import RankGroup
from baton_loadtest.client import connect
from baton_loadtest.files import check_writable
from baton_loadtest.options import ProfileOptions
from baton_loadtest.record import Record
from baton_loadtest.simulator.profile import Profile, RequestTime, StepTime, Work, read_profile

log = logging.getLogger(__name__)

ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CONTEXTS = (200, 2500, 20_000)
CHUNK_TOKENS = (16, 96, 224, 448, 896, 1536, 2304, 3072, 6144, 12_288)
MIXED_ROWS = (6, 40, 120)
MIXED_TOKENS = (200, 800, 1900, 5000)
LONG_PROMPT = 72_000
REQUEST_TOKENS = (64, 600, 6000, 24_000)
WARMING_REQUESTS = 40  # a server that has just started is slower than it will be
TIMED_REQUESTS = 11
REPEATS = 5
SLOW_STEP_S = 0.5  # a series stops growing here, which keeps a CPU's profile short


def profile(model: ModelOptions, wanted: ProfileOptions, options: EngineOptions) -> None:
    check_writable(wanted.output)
    if wanted.url:
        if not Path(wanted.output).exists():
            raise SetupError(f"--url adds to {wanted.output}: make that first, without --url.")
        result = read_profile(wanted.output)
        vocab = resolve(model, weights=False).vocab_size
        result.requests = asyncio.run(_time_requests(wanted, vocab, result.max_model_len))
    else:
        source = resolve(model, weights=True)
        with closing(RankGroup(options)) as group:
            with torch.inference_mode():
                engine = group.start_engine(source)
            result = profile_engine(engine, _label(model))
    result.write(Path(wanted.output))
    log.info("Wrote %s", wanted.output)


def _label(model: ModelOptions) -> str:
    pages = "FP8 pages" if model.kv_cache_dtype != "auto" else None
    return ", ".join(filter(None, [Path(model.model).name, model.quantization, pages]))


def profile_engine(engine: Engine, model: str) -> Profile:
    """The engine must be idle. It is left usable, with an empty cache."""
    own, sizes, device = engine.scheduler, engine.runner.sizes, engine.runner.device
    assert not own.sequences
    for checkpoint in list(own.memory.tree.checkpoints.values()):
        own.memory.tree.evict(checkpoint)
    bench, start = _Bench(engine), perf_counter()
    gc.freeze()  # as in a worker: a full collection would walk all of torch inside a timing
    try:
        with torch.inference_mode():
            bench.time_prefills()
            bench.time_long_prompt()
            bench.time_decodes()
            bench.time_mixed()
    finally:
        engine.scheduler = own
        gc.unfreeze()
    if not any(timing.work.rows for timing in bench.steps):
        raise SetupError("No sequence that could be timed fits: raise --kv-cache-tokens.")
    log.info("Timed %d kinds of step in %.1f s", len(bench.steps), perf_counter() - start)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    degree = engine.runner.model.rank.degree
    return Profile(
        model=model,
        device=f"{degree} x {name}" if degree > 1 else name,
        paged=own.memory.layout.paged,
        slot=own.memory.layout.slot,
        pages=sizes.pages,
        slots=sizes.slots,
        max_num_seqs=sizes.seats,
        max_num_batched_tokens=sizes.prefill_tokens,
        max_model_len=sizes.max_model_len,
        overlap=engine.overlap,
        steps=bench.steps,
        lone_steps=bench.lone_steps,
    )


async def _time_requests(wanted: ProfileOptions, vocab: int, limit: int) -> list[RequestTime]:
    """Prompts that the server has cached, so that nearly all their time is spent outside steps."""
    assert wanted.url
    timings: list[RequestTime] = []
    async with connect(wanted.url, None, wanted.api_key, timeout_s=600) as client:
        for length in (size for size in REQUEST_TOKENS if size + 3 <= limit):
            body = {"prompt": random.choices(range(vocab), k=length), "max_tokens": 3}
            body |= {"temperature": 0, "ignore_eos": True}
            records = []
            for _ in range((2 if timings else WARMING_REQUESTS) + TIMED_REQUESTS):
                records.append(record := Record(perf_counter()))
                await client.ask(body, record)
                if record.error:
                    raise SetupError(f"A request to {wanted.url} failed: {record.error}.")
            seconds = median(record.ttft or 0 for record in records[-TIMED_REQUESTS:])
            timings.append(RequestTime(length, records[-1].cached_tokens or 0, round(seconds, 6)))
    return timings


class _TimedScheduler(Scheduler):
    def __init__(self, memory: Memory, seats: int, budget: int) -> None:
        super().__init__(memory, seats, budget)
        self.confirmed: list[tuple[Step, float]] = []

    def confirm(self, step: Step, results: list[Sampled]) -> None:
        super().confirm(step, results)
        self.confirmed.append((step, perf_counter()))
        for _, item in self.outbox:
            if isinstance(item, Failed):
                raise SetupError(f"A step failed, so its time means nothing: {item.reason}.")
        self.outbox.clear()


class _Bench:
    """Each series of steps runs on a scheduler of its own, which starts with empty pools."""

    def __init__(self, engine: Engine) -> None:
        self.steps: list[StepTime] = []
        self.lone_steps: list[StepTime] = []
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
        seats = self._sizes.seats
        steps = (4 if self._engine.overlap else 1) * JOURNAL_STEPS + 2
        for context in sorted({min(size, self._sizes.max_model_len // 2) for size in CONTEXTS}):
            for rows in [*(size for size in ROWS if size < seats), seats]:
                self._begin(self._most)
                if not all(self._seat(context, 1, steps) for _ in range(rows)):
                    break
                # The mean, because one step in JOURNAL_STEPS also writes the slots.
                timings = [timing for timing in self._run() if timing.work.rows == rows][1:-1]
                if not timings:
                    break
                seconds = sum(timing.seconds for timing in timings) / len(timings)
                self.steps.append(StepTime(timings[len(timings) // 2].work, round(seconds, 6)))
                if seconds > SLOW_STEP_S / 4:
                    break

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

    def _begin(self, budget: int, prompts: list[int] | None = None) -> None:
        memory = Memory(self._layout, self._sizes.pages, self._sizes.slots)
        self._scheduler = _TimedScheduler(memory, self._sizes.seats, budget)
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
