"""`baton profile`: times an engine's own steps, and what a server adds around them."""

import asyncio
import gc
import logging
import random
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

from baton.engine.loop import Engine
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.worker.ranks.group import RankGroup
from baton_loadtest.client import connect
from baton_loadtest.files import check_writable
from baton_loadtest.options import ProfileOptions
from baton_loadtest.record import Record
from baton_loadtest.simulator.bench import Bench
from baton_loadtest.simulator.profile import (
    Profile,
    RequestTime,
    Speculation,
    read_profile,
)

log = logging.getLogger(__name__)

REQUEST_TOKENS = (64, 600, 6000, 24_000)
WARMING_REQUESTS = 40  # a server that has just started is slower than it will be
TIMED_REQUESTS = 11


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
    bench, start = Bench(engine), perf_counter()
    gc.freeze()  # as in a worker: a full collection would walk all of torch inside a timing
    try:
        with torch.inference_mode():
            bench.time_prefills()
            bench.time_long_prompt()
            bench.time_decodes()
            bench.time_mixed()
            if own.drafting:
                bench.time_drafts(own.drafting)
    finally:
        engine.scheduler = own
        gc.unfreeze()
    if not any(timing.work.rows for timing in bench.steps):
        raise SetupError("No sequence that could be timed fits: raise --kv-cache-tokens.")
    log.info("Timed %d kinds of step in %.1f s", len(bench.steps), perf_counter() - start)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if (rank := engine.runner.model.rank).degree > 1:
        name = f"{rank.degree} x {name}"
    if rank.shares:
        name += " in shares of " + ",".join(f"{share:g}" for share in rank.shares)
    speculation = None
    if own.drafting and bench.drafted_steps:
        speculation = Speculation(
            "mtp" if engine.runner.model.draft_head else "ngram",
            own.drafting.most,
            own.drafting.budget,
        )
    return Profile(
        model=model,
        device=name,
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
        speculation=speculation,
        drafted_steps=bench.drafted_steps,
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
