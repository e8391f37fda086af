"""Times the kernels of one attention layer of DeepSeek-V4-Flash on a GPU, for each kind of layer.

    python benchmarks/window.py [--fp8] [--sweep]

Each runs in a CUDA graph, in turn over several layers' pages and slots.
"""

import argparse
from array import array
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from products import COPIES, micros, randn

from baton.cache.layout import union
from baton.engine.packer import Packer, measure
from baton.engine.pools import Pools
from baton.kernels import cuda
from baton.kernels.batch import Batch, Progress
from baton.kernels.cuda.latent_softmax import Tiling
from baton.kernels.cuda.launch import compiling_in_parallel
from baton.kernels.interface import Norm
from baton.layers.window import CSA, WINDOW_ONLY, WindowAttention, WindowConfig, memory_in
from baton.loading.weights import Weights
from baton.parallel.rank import Rank
from baton.scheduler.step import Chunk, Decode, Drafts, Segment, Step

HCA = "heavily_compressed_attention"
FLASH = WindowConfig(4096, 64, 512, 64, 1024, 8, 1024, 128, {CSA: 4, HCA: 128}, 64, 128, 512, 1e-6)
LAYERS, LONGEST = 8, 1 << 17
# (sequences, new tokens of each, context with those). Up to 16 tokens are a decode row.
CASES = [(1, 1, 4001), (32, 1, 4001), (1, 1, 64001), (32, 1, 64001), (32, 1, 64000)]
CASES += [(32, 4, 16001), (1, 2048, 4096), (1, 2048, 128000)]
SWEPT = [Tiling(16, 32, 4, 2), Tiling(16, 64, 4, 2), Tiling(32, 32, 8, 2), Tiling(32, 64, 4, 2)]
SWEPT += [Tiling(64, 32, 8, 3), Tiling(64, 64, 8, 2), Tiling(64, 64, 8, 2, False)]


def pack(pages: torch.Tensor, page_tokens: int, new: int, context: int) -> Batch:
    step, start, device = Step(), context - new, randn(1).device
    job = SimpleNamespace(images=(), sampling=SimpleNamespace(stop_tokens=()))
    for seat, own in enumerate(pages.tolist(), 1):
        holding = SimpleNamespace(pages=array("i", own), slot=seat)
        sequence = SimpleNamespace(holding=holding, seat=seat, job=job, tokens=[0] * context)
        if new <= 16:
            step.decodes.append(Decode(sequence, start, 0, drafts=Drafts(new - 1)))
        else:
            step.chunks.append(Chunk(sequence, start, context, [Segment(new, seat, seat)]))
    shape = measure(step, new)
    packer = Packer(page_tokens, shape.tokens, *pages.shape, device, width=shape.width)
    packer.pack(step, shape)
    batch = packer.batch(shape)
    if shape.rows:
        cuda.place_rows(batch, Progress(*batch.pages.new_zeros((2, 4))), page_tokens, 0)
    return batch


def timed(work: Callable[[int], object]) -> float:
    """`work` takes a layer's number."""

    def run() -> None:
        for turn in range(COPIES):
            work(turn % LAYERS)

    return micros(run)


def sweep(work: Callable[[int], object]) -> None:
    def tiled(tiling: Tiling, action: Callable[[], object]) -> object:
        with patch.dict(cuda.attend_window.__globals__, tiling_for=lambda *_: tiling):
            return action()

    with compiling_in_parallel():
        for tiling in SWEPT:
            tiled(tiling, partial(work, 0))
    print("   ", *(f"{tuple(each)} {tiled(each, partial(timed, work))};" for each in SWEPT))


def run_case(layer: WindowAttention, sequences: int, new: int, context: int, swept: bool) -> None:
    layout, spec, tokens = union([layer.layout] * LAYERS)[0], layer.spec, sequences * new
    each = layout.pages_for(context)
    pools = Pools(layout, sequences * each, sequences, sequences, spec.norm.device)
    for name, view in pools.views.items():
        view.copy_(randn(*view.shape[1:]) if view.is_floating_point() else 127 * (name != "began"))
    if spec.index_compressor:  # equal pages would tie in the top-k
        pools.views["index_keys"].copy_(randn(*pools.views["index_keys"].shape))
    memories = [memory_in({n: v[:, nth] for n, v in pools.views.items()}) for nth in range(LAYERS)]
    pages = 1 + torch.randperm(sequences * each, dtype=torch.int32).view(sequences, each)
    batch, tail = pack(pages, layout.page_tokens, new, context), memories[0].tail
    x = randn(tokens, FLASH.dim + (tail.ring.shape[2] if tail else 0))
    q, shares = randn(tokens, FLASH.heads, FLASH.dim), randn(tokens, FLASH.index_heads)
    asking = randn(tokens, FLASH.index_heads, FLASH.index_dim) if spec.index_compressor else None

    def store(nth: int):
        return cuda.store_window(x, asking, spec, memories[nth], batch)

    def choose(nth: int):
        sizes = FLASH.index_most, LONGEST, spec.ratio
        return cuda.choose(asking, shares, memories[nth].index_keys, batch, *sizes)

    def attend(nth: int) -> None:
        cuda.attend_window(q, keys, spec, memories[nth], batch, chosen)

    keys, chosen = store(0)[0], None if asking is None else choose(0)
    found = {"store": store, "attention": attend} | ({"top-k": choose} if chosen else {})
    print(f"  ratio {spec.ratio}:", *(f"{name} {timed(work)};" for name, work in found.items()))
    if swept and chosen:
        sweep(attend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp8", action="store_true", help="entries in FP8")
    parser.add_argument("--sweep", action="store_true", help="also time other tilings")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    rotation = randn(LONGEST, FLASH.turned).float().cos()
    weights = Weights(None, rotation.device, torch.bfloat16, Rank(), fp8_pages=options.fp8)
    norm, kinds = Norm(randn(FLASH.hidden).float(), FLASH.eps), (WINDOW_ONLY, CSA, HCA)
    layers = [WindowAttention(FLASH, kind, weights, norm, rotation) for kind in kinds]
    for sequences, new, context in CASES:
        print(f"{sequences} x {new} tokens in a context of {context}, µs", flush=True)
        for layer in layers:
            run_case(layer, sequences, new, context, options.sweep)


if __name__ == "__main__":
    main()
