"""Searches for the tiling of each product that makes a whole step fastest, on a GPU.

    python benchmarks/tune.py MODEL --rows 32 [--quantization fp8] [--layers 8]

A product timed alone would mislead, because kernels overlap their neighbours. Up to 256 rows are a
decode step, and more are a prompt. Several of these can run at once: they take turns on the GPU.
"""

import argparse
import contextlib
import fcntl
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from gpu_steps import submit

from baton.engine.build import Builder
from baton.kernels.cuda import tiling
from baton.kernels.cuda.launch import compiling_in_parallel
from baton.kernels.cuda.tiling import Problem, Tiling
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.parallel.rank import Rank
from baton.protocol.messages import Sampling

Key = tuple[Problem, ...]  # with one more item for a product of experts
CHOSEN: dict[Key, Tiling] = {}
GAIN = 0.998  # a change must beat the noise

# (outputs, depth, stages, warps)
FEW = [(64, 128, 4, 4), (64, 256, 3, 4), (64, 256, 4, 4), (64, 512, 3, 4), (64, 512, 2, 4)]
FEW += [(32, 256, 4, 2), (32, 512, 3, 2), (32, 256, 3, 4), (64, 256, 2, 2), (128, 256, 3, 8)]
MANY = [(64, 128, 3, 4), (64, 128, 4, 4), (64, 256, 3, 4), (128, 128, 3, 8), (128, 128, 5, 8)]
MANY += [(128, 256, 3, 8), (256, 128, 3, 8)]


def revectored(now: Tiling, key: Key) -> list[Tiling]:
    """Of a product of one row: those whose weights fit in a thread's registers."""
    pieces = key[0].depth * (key[0].bits or 16) // 128
    sizes = ((outputs, warps) for outputs in (2, 4, 8, 16, 32) for warps in (1, 2, 4, 8))
    return [Tiling(1, n, 0, 1, warps) for n, warps in sizes if n * pieces <= 1024 * warps]


def resized(now: Tiling, key: Key) -> list[Tiling]:
    sizes = FEW if now.rows <= 32 else MANY
    return [Tiling(now.rows, *size, *now[5:]) for size in sizes]


def reheighted(now: Tiling, key: Key) -> list[Tiling]:
    heights = [8, 16] if now.rows <= 16 else [32, 64, 128, 256]
    return [now._replace(rows=each) for each in heights if each <= tiling.tile_rows(key[0].rows)]


def split(now: Tiling, key: Key) -> list[Tiling]:
    fitting = tiling.most_splits(key[0], now) if len(key) == 1 else 1
    return [now._replace(splits=each) for each in range(1, fitting + 1)]


def overlapped(now: Tiling, key: Key) -> list[Tiling]:
    sizes = 0, 128, 256, 512, 1024, 2048, 4096
    return [now._replace(prefetch=size, early=early) for size in sizes for early in (False, True)]


@contextlib.contextmanager
def gpu_turn() -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / "baton-tune.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


def micros(step: Callable[[], None]) -> float:
    try:
        with compiling_in_parallel():
            step()
        torch.cuda.empty_cache()  # of the last graph's pool
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")  # a new kernel loads meanwhile
        try:
            step()
        finally:
            graph.capture_end()
    except Exception as error:  # such as too much shared memory
        print(repr(error)[:80])
        return float("inf")
    events = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
    with gpu_turn():
        for event in events:
            graph.replay()
            event.record()
    return min(a.elapsed_time(b) for a, b in zip(events[:-2], events[2:], strict=True)) * 500


def one_step(options: argparse.Namespace) -> Callable[[], None]:
    """The layers' part of a real step, which can be repeated."""
    config = json.loads((Path(options.model) / "config.json").read_text())
    fewer = {} if "hybrid_override_pattern" in config else {"num_hidden_layers": options.layers}
    for key in "layer_types", "layers_block_type", "hybrid_override_pattern":
        if kinds := config.get("text_config", config).get(key):
            fewer[key] = kinds[: options.layers]
    model = ModelOptions(
        model=options.model,
        load_format="dummy",
        language_model_only=True,
        quantization=options.quantization,
        hf_overrides={"text_config": fewer} if "text_config" in config else fewer,
    )
    rows, decodes = options.rows, options.rows <= 256
    seats = rows if decodes else 1
    sizes = EngineOptions(kv_cache_tokens=65536, state_slots=seats + 2, max_num_seqs=seats)
    builder = Builder(resolve(model, weights=True), sizes, Rank())
    steps = []
    engine = builder.allocate_leader(builder.load(), steps.append)
    run, engine.runner.run = engine.runner.run, lambda step: run(steps.append(step) or step)
    for _ in range(seats):
        submit(engine, 100 if decodes else rows, Sampling(max_tokens=64, temperature=0))
    while not steps or not steps[-1].shape or (decodes and steps[-1].shape.chunks):
        engine.step()
    torch.cuda.synchronize()
    return lambda: engine.runner._forward(steps[-1].shape)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--quantization")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    step = one_step(options)
    for name in "product_tiling", "experts_tiling", "vector_tiling":
        default = getattr(tiling, name)
        setattr(tiling, name, lambda *key, default=default: CHOSEN.setdefault(key, default(*key)))
    print(f"at first: {micros(step) / options.layers:.2f} µs a layer")
    for change in revectored, reheighted, resized, split, overlapped:
        for key, now in CHOSEN.items():
            if (now.rows == 1) != (change is revectored):
                continue
            times = {}
            for each in dict.fromkeys([now, *change(now, key)]):
                if each == now or each.splits <= tiling.most_splits(key[0], each):
                    CHOSEN[key] = each
                    times[each] = micros(step) / options.layers
            best = min(times, key=times.__getitem__)
            CHOSEN[key] = best if times[best] < GAIN * times[now] else now
            print("  ", *key[0][:3], *(f"{tuple(map(int, k))} {v:.2f}" for k, v in times.items()))
        print(f"{change.__name__}: {micros(step) / options.layers:.2f} µs a layer")
        for key, now in CHOSEN.items():
            print(" ", tuple(map(int, key[0])), tuple(map(int, now)), flush=True)


if __name__ == "__main__":
    main()
