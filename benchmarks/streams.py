"""Times DeepSeek-V4-Flash's stream mixing and its experts on a GPU, beside the memory limit.

    python benchmarks/streams.py [--rows 1,32,8192] [--bandwidth 3.35e12]

Each runs in a CUDA graph, in turn over enough different weights to outgrow the L2 cache.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace

import torch
from products import COPIES, micros, randn

from baton.kernels import cuda
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import ExpertsSpec, ExpertStack, Routing
from baton.kernels.streams import Mixer, Streams
from baton.loading.formats import rounded
from baton.loading.schemes import MXFP4, Format

HIDDEN, INNER, ROUTED, PER_TOKEN, STREAMS, SCORES = 4096, 2048, 256, 6, 4, 24

Work = tuple[Callable[[], None], float]  # and the bytes that each of its COPIES must move


def mixing(x: Normed) -> Work:
    rows, ones = len(x.values), torch.ones(SCORES, device="cuda")
    weights = (randn(2, SCORES, STREAMS * HIDDEN) / 128 for _ in range(COPIES))
    mixers = [Mixer(each, ones, ones, 1e-6, 1e-6, 20) for each in weights]
    first = cuda.mix_streams(Streams(randn(rows, STREAMS, HIDDEN)), mixers[0], x)

    def run() -> None:
        streams = first
        for mixer in mixers:
            streams = cuda.mix_streams(streams, mixer, x)

    return run, mixers[0].weights.nbytes + 2 * (first.values.nbytes + x.values.nbytes)


def random_stack(count: int, shape: tuple[int, int], form: Format) -> Matrix:
    one = rounded("", shape, form, lambda *_: randn(*shape) / 64).cut(*map(range, shape))
    assert one.scales is not None
    values, scales = (each.expand(count, -1, -1).contiguous() for each in (one.values, one.scales))
    return replace(one, values=values, scales=scales)


def experts(x: Normed) -> Work:
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    routed = ExpertStack(0, *(random_stack(ROUTED, shape, MXFP4) for shape in shapes))
    routing, specs = Routing("sqrtsoftplus", scale=1.5, float32=True), []
    for _ in range(COPIES):
        shared = ExpertStack(
            ROUTED, *(random_stack(1, each, Format(8, 128, 128)) for each in shapes)
        )
        router, bias = randn(1, ROUTED, HIDDEN) / 64, torch.zeros(ROUTED, device="cuda")
        stacks = [routed, shared]
        specs.append(
            ExpertsSpec(ROUTED, PER_TOKEN, routing, False, router, stacks, bias, limit=10.0)
        )

    def run() -> None:
        for spec in specs:
            cuda.add_experts(x, x, spec, 0.01)

    chosen = 1 - (1 - PER_TOKEN / ROUTED) ** len(x.values)
    read = chosen * (routed.up.nbytes + routed.down.nbytes)
    return run, read + shared.up.nbytes + shared.down.nbytes + router.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="1,32,8192")
    parser.add_argument("--bandwidth", type=float, default=3.35e12, help="bytes a second")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for rows in map(int, options.rows.split(",")):
        for make in mixing, experts:
            x = Normed(randn(rows, HIDDEN), Norm(torch.ones(HIDDEN, device="cuda"), 1e-6))
            run, moved = make(x)
            taken = micros(run)
            share = moved / options.bandwidth * 1e6 / taken
            print(f"{make.__name__}, {rows} rows: {taken} µs, {share:.0%} of the memory limit")


if __name__ == "__main__":
    main()
