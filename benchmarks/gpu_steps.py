"""Times an engine's steps on a GPU, without HTTP, and shows which kernels the time goes to.

    python benchmarks/gpu_steps.py MODEL [--rows 1,32] [--prompts 1024] [--kernels]
        [--context 24000] [--quantization fp8] [--kv-cache-dtype fp8] [--speculative-config JSON]

Weights are random. A decode step's limit is the time to read the weights, and each row's slot and
pages, once at the bandwidth that a large sum reaches on the same GPU. Of a layer's experts, it
counts those that the rows choose if they choose evenly and independently: exact for one row.
A step with drafts has all that it may have, and is set against the same limit.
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

import torch

from baton.engine.loop import Engine
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from baton.worker.ranks.group import RankGroup

STEPS = 64
NAMES = map(str, itertools.count())


def submit(engine: Engine, length: int, sampling: Sampling) -> Sequence:
    tokens = pack(random.choices(range(1000, 30000), k=length))
    job = Job(request=next(NAMES), attempt=0, tokens=tokens, prompt_len=length, sampling=sampling)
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


def time_decode(engine: Engine, rows: int, context: int, bandwidth: float, kernels: bool) -> None:
    model, seconds = engine.runner.model, {}
    for name, temperature in (("sampled", 0.7), ("greedy", 0.0)):
        sampling = Sampling(
            max_tokens=6 * STEPS * model.row_tokens, temperature=temperature, top_p=0.9
        )
        sequences = [submit(engine, context - STEPS // 2, sampling) for _ in range(rows)]
        while not all(sequence.generated > 2 for sequence in sequences):
            if not engine.step():
                raise RuntimeError(f"a sequence failed: {engine.scheduler.outbox[:1]}")
        seconds[name] = run(engine, STEPS) / STEPS
        if kernels and not temperature:
            show_kernels(engine, 8)
        for sequence in sequences:
            engine.scheduler.end(sequence)
        run(engine)
    read = model.embedding.head.nbytes + sum(each.weight_bytes(rows) for each in model.body.layers)
    read += model.body.connections.nbytes
    read += rows * sum(each.cache_bytes(context) for each in model.body.layers)
    print(
        f"decode, {rows} rows of {context}: {seconds['greedy'] * 1e3:.3f} ms, "
        f"{read / bandwidth / seconds['greedy']:.0%} of the limit; "
        f"top-p costs {seconds['sampled'] / seconds['greedy'] - 1:+.1%}"
    )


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
    parser.add_argument("--context", type=int, default=1280)
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    parser.add_argument("--speculative-config", type=json.loads, default={})
    parser.add_argument("--kernels", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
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
    )
    engine = RankGroup(options).start_engine(resolve(model, weights=True))
    gc.freeze()  # as in a worker
    for rows in arguments.rows:
        time_decode(engine, rows, arguments.context, bandwidth, arguments.kernels)
    for length in arguments.prompts:
        time_prefill(engine, length, arguments.kernels)


if __name__ == "__main__":
    main()
