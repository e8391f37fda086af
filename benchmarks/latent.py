"""Times one layer's latent attention on a GPU, beside FlashInfer's paged MLA, and sparse attention.

    python benchmarks/latent.py [--fp8] [--sweep]

The heads are Kimi Linear's, and for sparse attention DeepSeek-V3.2's. Each kernel runs in a CUDA
graph, in turn over several layers' pages. FlashInfer's time includes its plan, and `error` is the
distance of its result from Triton's. `layer` has all between the projections, and `expanded` the
same with keys and values made from the latents.
"""

import argparse
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from products import COPIES, micros, randn

from baton.engine.packer import Packer, measure
from baton.kernels import cuda
from baton.kernels.batch import Batch, LongChunk, Progress
from baton.kernels.cuda import attend_expanded, latent_softmax
from baton.kernels.cuda.attend_latents import attend_latent_chunks, attend_latent_rows
from baton.kernels.cuda.attend_planned import attend_planned, kernel_for
from baton.kernels.cuda.latent_softmax import Tiling
from baton.kernels.cuda.launch import compiling_in_parallel
from baton.kernels.latent import Latents, LatentSpec
from baton.kernels.matrix import FP8
from baton.scheduler.step import Chunk, Decode, Drafts, Step

PAGE, LATENT, SHARED, KEY = 64, 512, 64, 128
HEADS, SPARSE_HEADS, INDEX_HEADS, TOP_K, LONGEST = 32, 128, 64, 2048, 163840
SCALE = (KEY + SHARED) ** -0.5
LAYERS = 8
# (sequences, new tokens of each, context with those). Up to 16 tokens are a decode row.
CASES = [(1, 1, 4000), (32, 1, 4000), (1, 1, 64000), (32, 1, 64000), (32, 4, 16000)]
CASES += [(1, 64, 64000), (1, 2048, 2048), (1, 2048, 64000), (1, 8192, 16384)]
SWEPT = [Tiling(16, 32, 4, 2), Tiling(16, 64, 4, 2), Tiling(32, 32, 4, 3), Tiling(64, 32, 8, 3)]
SWEPT += [Tiling(32, 64, 4, 2), Tiling(32, 64, 8, 2), Tiling(64, 64, 8, 2)]
SWEPT += [Tiling(32, 64, 4, 2, False), Tiling(64, 64, 8, 2, False)]


class Case:
    """A step whose sequences' pages are scattered over a pool of random numbers."""

    def __init__(self, sequences: int, new: int, context: int, fp8: bool) -> None:
        self.sequences, self.new, self.context = sequences, new, context
        self.tokens, each = sequences * new, -(-context // PAGE)
        self.pages = 1 + torch.randperm(sequences * each, dtype=torch.int32).view(sequences, each)
        self.batch = self._pack()
        widths = LATENT, SHARED, KEY
        pool = randn(1 + sequences * each, LAYERS, PAGE * sum(widths))
        parts = (pool.to(FP8) if fp8 else pool).split([PAGE * width for width in widths], dim=2)
        latent, shared, self.index_keys = (
            part.unflatten(2, (PAGE, -1)).unbind(1) for part in parts
        )
        self.layers = list(map(Latents, latent, shared))

    def _pack(self) -> Batch:
        step, start, device = Step(), self.context - self.new, randn(1).device
        job = SimpleNamespace(images=(), sampling=SimpleNamespace(stop_tokens=()))
        for own in self.pages.tolist():
            holding = SimpleNamespace(pages=array("i", own), slot=0)
            sequence = SimpleNamespace(holding=holding, seat=0, job=job, tokens=[0] * self.context)
            if self.new <= 16:
                step.decodes.append(Decode(sequence, start, 0, drafts=Drafts(self.new - 1)))
            else:
                step.chunks.append(Chunk(sequence, start, self.context))
        shape = measure(step, self.new)
        packer = Packer(PAGE, self.tokens, *self.pages.shape, device, width=shape.width)
        packer.pack(step, shape)
        batch = packer.batch(shape)
        if shape.rows:
            cuda.place_rows(batch, Progress(*batch.pages.new_zeros((2, 4))), PAGE, 0)
        return batch

    def time(self, work: Callable[[int], object]) -> float:
        """`work` takes a layer's number."""

        def run() -> None:
            for turn in range(COPIES):
                work(turn % LAYERS)

        return micros(run)

    def queries(self, heads: int) -> Latents:
        return Latents(randn(self.tokens, heads, LATENT), randn(self.tokens, heads, SHARED))


def flashinfer(case: Case, queries: Latents, ours: torch.Tensor) -> str:
    kernel, out = kernel_for(queries.latent, case.layers[0]), torch.empty_like(ours)
    if kernel is None:
        return "FlashInfer has no kernel here"

    def attend(layer: int) -> None:
        arguments = queries, case.layers[layer], case.batch, out, SCALE, 1.0
        attend_planned(kernel, *arguments, rows=case.batch.shape.rows > 0)

    attend(0)
    error = float((out.float() - ours).norm() / ours.float().norm())
    return f"FlashInfer {case.time(attend)} (error {error:.4f})"


def sweep(case: Case, work: Callable[[int], object]) -> None:
    def tiled(tiling: Tiling, action: Callable[[], object]) -> object:
        with patch.object(latent_softmax, "tiling_for", lambda *_: tiling):
            return action()

    with compiling_in_parallel():
        for tiling in SWEPT:
            tiled(tiling, partial(work, 0))
    print("   ", *(f"{tuple(each)} {tiled(each, partial(case.time, work))};" for each in SWEPT))


def dense(case: Case, options: argparse.Namespace) -> None:
    queries, batch = case.queries(HEADS), case.batch
    out = torch.empty_like(queries.latent)
    attend = attend_latent_rows if batch.shape.rows else partial(attend_latent_chunks, skipped=None)
    up, norm = randn(HEADS, 2 * KEY, LATENT) * LATENT**-0.5, randn(LATENT).float()
    inputs = randn(case.tokens, HEADS * (KEY + SHARED)), randn(case.tokens, LATENT + SHARED)
    spec = LatentSpec(up, KEY, norm, 1e-6, SCALE, None)

    def kernel(layer: int) -> None:
        attend(queries, case.layers[layer], batch, out, SCALE, 1.0)

    def whole(step: Batch, layer: int) -> None:
        cuda.latent_attention(*inputs, spec, case.layers[layer], step, None)

    took = case.time(kernel)
    read = case.sequences * case.context * (LATENT + SHARED) * case.layers[0].latent.itemsize
    pairs = case.tokens * (case.context - case.new / 2) * HEADS
    speeds = f"{read / took / 1e3:.0f} GB/s, {pairs * (4 * LATENT + 2 * SHARED) / took / 1e6:.0f}"
    kernel(0)
    found = [f"Triton {took} ({speeds} TFLOPS)", flashinfer(case, queries, out)]
    found.append(f"layer {case.time(partial(whole, batch))}")
    if batch.shape.chunks:
        chunk = LongChunk(0, 0, case.new, case.context - case.new, int(batch.chunk_pages[0]))
        with patch.object(attend_expanded, "suits", lambda *_: True):
            found.append(f"expanded {case.time(partial(whole, replace(batch, long_chunk=chunk)))}")
    print("  dense:", "; ".join(found))
    if options.sweep and case.tokens * case.context < 1 << 24:
        sweep(case, kernel)


def sparse(case: Case, options: argparse.Namespace) -> None:
    asking = randn(case.tokens, INDEX_HEADS, KEY), randn(case.tokens, INDEX_HEADS)
    queries = case.queries(SPARSE_HEADS)

    def choose(layer: int):
        return cuda.choose(*asking, case.index_keys[layer], case.batch, TOP_K, LONGEST)

    def attend(layer: int) -> None:
        cuda.attend_chosen(queries, case.layers[layer], chosen, SCALE, 1.0)

    chosen = choose(0)
    print(f"  sparse: scores and top-k {case.time(choose)}; attention {case.time(attend)}")
    if options.sweep and case.tokens <= 2048:
        sweep(case, attend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp8", action="store_true", help="pages in FP8")
    parser.add_argument("--sweep", action="store_true", help="also time other tilings")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for sequences, new, context in CASES:
        print(f"{sequences} x {new} tokens in a context of {context}, µs", flush=True)
        case = Case(sequences, new, context, options.fp8)
        dense(case, options)
        sparse(case, options)
        del case
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
