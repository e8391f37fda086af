"""Times a few steps before a worker serves, so that placement knows its costs from the start."""

from time import perf_counter

from baton.cache.memory import Memory
from baton.engine.loop import Engine
from baton.engine.rates import fit_steps
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence

PROMPT_IDS = 256  # every vocabulary has these


def calibrate(engine: Engine) -> None:
    """Call it before the engine has any sequence, because the steps overwrite its pools."""
    # A scheduler of its own, so that nothing stays in the engine's cache or counters.
    real, runner = engine.scheduler, engine.runner
    memory = Memory(real.memory.layout, real.memory.pages.total, real.memory.slots.total, False)
    scratch = Engine(Scheduler(memory, 1, real.max_prefill_tokens), runner, engine.overlap)

    def time_prefill(tokens: int) -> float:
        prompt = pack([position % PROMPT_IDS for position in range(tokens)])
        sampling = Sampling(max_tokens=1, temperature=0)
        job = Job(request="warm-up", attempt=0, tokens=prompt, prompt_len=tokens, sampling=sampling)
        scratch.scheduler.add(Sequence(job, ""))
        start = perf_counter()
        while scratch.step():
            pass
        return perf_counter() - start

    longest = min(real.max_prefill_tokens, runner.sizes.max_model_len - 1)
    engine.rates = fit_steps(time_prefill, max(longest, 1))
