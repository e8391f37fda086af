"""Times a few steps before a worker serves, so that placement and drafting know their costs."""

from statistics import median
from time import perf_counter

from baton.cache.memory import Memory
from baton.engine.loop import Engine
from baton.engine.rates import fit_steps
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.drafters import HeadDrafter
from baton.scheduler.drafting import DraftCosts, Drafting
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import Drafts

PROMPT_IDS = 256  # every vocabulary has these
DRAFTED_ROWS = 1, 8, 32, 128
TIMED_STEPS = 7
SLOW_S = 0.05  # for all of those. Past it, fewer steps are timed and no larger batch is
LEAST_COST = 0.01  # of a draft, whatever noise says


def calibrate(engine: Engine) -> None:
    """Call it before the engine has any sequence, because the steps overwrite its pools."""
    real = engine.scheduler

    def time_prefill(tokens: int) -> float:
        scratch = _scratch(engine, [[position % PROMPT_IDS for position in range(tokens)]], 1)
        start = perf_counter()
        while scratch.step():
            pass
        return perf_counter() - start

    longest = min(real.max_prefill_tokens, engine.runner.sizes.max_model_len - 1)
    engine.rates = fit_steps(time_prefill, max(longest, 1))
    if real.drafting:
        real.drafting.costs = _draft_costs(engine, real.drafting)


def _draft_costs(engine: Engine, drafting: Drafting) -> DraftCosts:
    sizes, table = engine.runner.sizes, []
    most_rows = max(min(sizes.seats, sizes.pages // 3), 1)
    for rows in sorted({min(rows, most_rows) for rows in DRAFTED_ROWS}):
        most = min(drafting.most, drafting.budget // rows)
        plain, one, full = (_time_decodes(engine, rows, drafts) for drafts in (0, 1, most))
        further = (full - one) / max(most - 1, 1)
        table.append((rows, max(one / plain - 1, LEAST_COST), max(further / plain, LEAST_COST)))
        if plain > SLOW_S:
            break
    return DraftCosts(*zip(*table, strict=True))


def _time_decodes(engine: Engine, rows: int, drafts: int) -> float:
    reply = min((TIMED_STEPS + 4) * (1 + drafts), engine.runner.sizes.max_model_len - 1)
    drafting = fixed_drafting(engine, rows, drafts)
    scratch = _scratch(engine, [[row % PROMPT_IDS] for row in range(rows)], reply, drafting)
    while scratch.scheduler.queued_tokens():
        scratch.step()
    times: list[float] = []
    while len(times) < 3 or (len(times) < TIMED_STEPS and sum(times) < SLOW_S):
        start = perf_counter()
        scratch.step()
        times.append(perf_counter() - start)
    for sequence in list(scratch.scheduler.sequences.values()):
        scratch.scheduler.end(sequence)
    while scratch.step():
        pass
    # A busy host only adds time, and a cost that it inflates would keep drafts off for good. But
    # where steps overlap, one that follows a delay seems shorter than it is.
    return median(times) if engine.overlap else min(times)


def fixed_drafting(
    engine: Engine, rows: int, drafts: int, chance: float | None = None
) -> Drafting | None:
    """For timing: every row gets so many drafts, whatever becomes of them."""
    guesser = HeadDrafter() if engine.runner.model.draft_head else _Guesser()
    return Drafting(guesser, drafts, rows * drafts, chance) if drafts else None


class _Guesser:
    """Its tokens differ, so that they meet as many experts as real ones would."""

    def offer(self, sequence: Sequence, position: int, most: int) -> Drafts:
        first = sequence.seat * most
        return Drafts(most, tuple(token % PROMPT_IDS for token in range(first, first + most)))


def _scratch(
    engine: Engine, prompts: list[list[int]], reply: int, drafting: Drafting | None = None
) -> Engine:
    """With a scheduler of its own, so that nothing stays in the engine's cache or counters."""
    real = engine.scheduler
    memory = Memory(real.memory.layout, real.memory.pages.total, real.memory.slots.total, False)
    scheduler = Scheduler(memory, len(prompts), real.max_prefill_tokens, drafting)
    sampling = Sampling(max_tokens=reply, temperature=0)
    for attempt, prompt in enumerate(prompts):
        tokens, length = pack(prompt), len(prompt)
        job = Job(
            request="warm-up", attempt=attempt, tokens=tokens, prompt_len=length, sampling=sampling
        )
        scheduler.add(Sequence(job, ""))
    return Engine(scheduler, engine.runner, engine.overlap)
