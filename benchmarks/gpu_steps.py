"""Times an engine's steps on a GPU, without HTTP, and shows which kernels the time goes to.

    python benchmarks/gpu_steps.py MODEL [--rows 1,32] [--prompts 1024] [--kernels] [--eager]
        [--context 4000,64000] [--quantization fp8] [--kv-cache-dtype fp8]
        [--speculative-config JSON]

Weights are random. A decode step's limit is the time to read the weights, and each row's slot and
pages, once at the bandwidth that a large sum reaches on the same GPU. Of a layer's experts, it
counts those that the rows take in the next step. More than four rows take theirs from a random
table, so that they spread evenly. A step with drafts has all that it may have.

To save time, all but the last tokens of the rows' contexts are computed once, and then copied.
"""

import argparse
import gc
import itertools
import json
import logging
import random
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from baton.engine.loop import Engine
from baton.kernels import cuda
from baton.kernels.cuda import experts
from baton.kernels.cuda.route import FEW_ROWS
from baton.layers.experts import Experts
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack, unpack
from baton.scheduler.sequence import Phase, Sequence
from baton.worker.ranks.group import RankGroup

STEPS = 64
OWN_TOKENS = 256  # of a row's context
NAMES = map(str, itertools.count())


def random_tokens(count: int) -> bytes:
    return pack(random.choices(range(1000, 30000), k=count))


def submit(
    engine: Engine, length: int, sampling: Sampling, prefix: bytes = b"", salt: str = ""
) -> Sequence:
    """`length` tokens follow the prefix."""
    tokens = prefix + random_tokens(length)
    job = Job(
        request=next(NAMES),
        attempt=0,
        tokens=tokens,
        prompt_len=len(unpack(tokens)),
        sampling=sampling,
        salt=salt,
    )
    sequence = Sequence(job, "benchmark")
    engine.scheduler.add(sequence)
    return sequence


def run(engine: Engine, steps: int = 1 << 30) -> float:
    """The seconds that so many steps take, or all that there are."""
    start = time.perf_counter()
    for _ in range(steps):
        if not engine.step():
            break
    engine.scheduler.outbox.clear()
    return time.perf_counter() - start


def show_kernels(engine: Engine, steps: int) -> None:
    """Kernels overlap, so each is charged only the time by which it ends after the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(engine, steps)
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    spent, calls, last = Counter[str](), Counter[str](), None
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        start, end = event.time_range.start, event.time_range.end
        spent["(idle)"] += max(start - (last or start), 0)
        spent[event.name] += end - max(start, last or start)
        calls[event.name] += 1
        last = end
    for name, micros in spent.most_common(20):
        print(f"    {micros / 1e3:9.3f} ms {calls[name]:6} x {name[:60]}")


def cached_copies(engine: Engine, prefix: bytes, count: int) -> list[str]:
    """The salts under which the cache now has the prefix, each in memory of its own."""
    memory, pools, salts = engine.scheduler.memory, engine.runner.pools, [next(NAMES)]
    submit(engine, 0, Sampling(max_tokens=1, temperature=0), prefix, salts[0])
    run(engine)
    found = memory.tree.match(salts[0], prefix)
    for salt in itertools.islice(NAMES, count - 1):
        own = memory.allocate(found.resume)
        pools.pages[list(own.pages)] = pools.pages[list(found.pages)]
        pools.slots[own.slot] = pools.slots[found.slot]
        memory.tree.file(salt, prefix, own.pages, own.slot)
        memory.release(own)
        salts.append(salt)
    return salts


def route_evenly() -> None:
    """Random weights can send most rows to the same few experts, which training prevents."""
    add_experts, tables = cuda.add_experts, {}

    def evenly(out, x, spec, scale):
        if (key := id(spec.router)) not in tables:
            scores = torch.rand((1 << 14, spec.routed), device=x.values.device)
            tables[key] = scores.topk(spec.per_token).indices.int()
        many = len(x.values) > FEW_ROWS
        add_experts(out, x, replace(spec, chosen=tables[key]) if many else spec, scale)

    cuda.add_experts = evenly


def without_graphs(engine: Engine):
    return patch.object(engine.runner.graphs, "run", lambda _, work: work())


def weights_read(engine: Engine) -> float:
    """In the next step."""
    model, route = engine.runner.model, experts.route
    read = model.embedding.head.nbytes + model.body.connections.nbytes
    read += sum(each.weight_bytes() for each in model.body.layers)
    specs = {id(each.spec.router) for each in model.body.layers if isinstance(each, Experts)}

    def counting(x, spec):
        nonlocal read
        normed, routes = route(x, spec)
        for first, up, down in spec.stacks if id(spec.router) in specs else ():
            unread = set(range(first, first + len(up.values))) - {*routes.experts.unique().tolist()}
            read -= len(unread) * (up[0].nbytes + down[0].nbytes)
        return normed, routes

    with without_graphs(engine), patch.object(experts, "route", counting):
        run(engine, 1)
    return read


def time_decode(
    engine: Engine, rows: int, context: int, bandwidth: float, options: argparse.Namespace
) -> None:
    model, seconds = engine.runner.model, {}
    engine.scheduler.forget_prefixes(lambda _: None)
    prefix = random_tokens(context - OWN_TOKENS - STEPS // 2)
    salts = cached_copies(engine, prefix, rows)
    for name, temperature in (("sampled", 0.7), ("greedy", 0.0)):
        sampling = partial(
            Sampling, max_tokens=6 * STEPS * model.row_tokens, temperature=temperature, top_p=0.9
        )
        sequences = [
            submit(engine, OWN_TOKENS, sampling(seed=int(salt)), prefix, salt) for salt in salts
        ]
        while not all(sequence.generated > 2 for sequence in sequences):
            if not engine.step():
                raise RuntimeError(f"a sequence failed: {engine.scheduler.outbox[:1]}")
        seconds[name] = run(engine, STEPS) / STEPS
        read = weights_read(engine)
        read += rows * sum(each.cache_bytes(context) for each in model.body.layers)
        print(
            f"decode, {rows} rows of {context}, {name}: {seconds[name] * 1e3:.3f} ms, "
            f"{read / bandwidth / seconds[name]:.1%} of the limit ({read / 1e9:.2f} GB)"
        )
        if temperature:
            if options.kernels:
                show_kernels(engine, 8)
            with without_graphs(engine):
                seconds["eager"] = run(engine, 8 * options.eager) / 8
        if not all(each.phase is Phase.RUNNING for each in sequences):
            raise RuntimeError("a sequence has stopped: the pools may be too small for these rows")
        for sequence in sequences:
            engine.scheduler.end(sequence)
        run(engine)
    if options.eager:
        print(f"decode, {rows} rows of {context}, without graphs: {seconds['eager'] * 1e3:.2f} ms")


def time_prefill(engine: Engine, length: int, kernels: bool) -> None:
    seconds = []
    for _ in range(5 if length < 50000 else 1):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        submit(engine, length, Sampling(max_tokens=1, temperature=0))
        seconds.append(run(engine))
    extra = (torch.cuda.max_memory_allocated() - before) / 2**20
    if kernels:
        submit(engine, length, Sampling(max_tokens=1, temperature=0))
        show_kernels(engine, 1 << 30)
    print(f"prefill, {length} tokens: {statistics.median(seconds) * 1e3:.2f} ms, {extra:.0f} MiB")


def read_bandwidth() -> float:
    data, seconds = torch.randn(1 << 30, device="cuda"), []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        data.sum()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return data.nbytes / min(seconds)


@torch.inference_mode()
def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",") if part]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=numbers, default=[1, 8, 32, 128])
    parser.add_argument("--prompts", type=numbers, default=[128, 1024, 8192, 30000])
    parser.add_argument("--context", type=numbers, default=[1280])
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    parser.add_argument("--speculative-config", type=json.loads, default={})
    parser.add_argument("--kernels", action="store_true")
    parser.add_argument("--eager", action="store_true", help="also time decode without graphs")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    route_evenly()
    bandwidth = read_bandwidth()
    print(f"{torch.cuda.get_device_name()} reads {bandwidth / 1e12:.2f} TB/s")
    model = ModelOptions(
        model=arguments.model,
        load_format="dummy",
        quantization=arguments.quantization,
        kv_cache_dtype=arguments.kv_cache_dtype,
    )
    options = EngineOptions(
        gpu_memory_utilization=arguments.gpu_memory_utilization,
        speculative_config=arguments.speculative_config,
        max_num_seqs=(seats := max(arguments.rows, default=1)),
        state_slots=5 * seats + 8,
    )
    engine = RankGroup(options).start_engine(resolve(model, weights=True))
    gc.freeze()  # as in a worker
    for context, rows in itertools.product(arguments.context, arguments.rows):
        time_decode(engine, rows, context, bandwidth, arguments)
    for length in arguments.prompts:
        time_prefill(engine, length, arguments.kernels)


if __name__ == "__main__":
    main()
