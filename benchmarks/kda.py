"""Times one KDA layer of Kimi Linear's shape on a GPU: Baton's kernels, and FLA's if installed.

    python benchmarks/kda.py [--tokens 1024,8192] [--rows 1,32,128] [--tune] [--without-fla]

Each runs in a CUDA graph. Both scans get the same normalised inputs, and their errors are against
the reference scan in float32. Baton's decode includes the convolution, the gated norm and settling,
and FLA's does not. FLA tunes itself at its first call, which takes a minute or more.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from products import COPIES, micros, randn
from triton import OutOfResources

from baton.cache.layout import CacheLayout, CacheTensor, union
from baton.engine.packer import Packer, shape_for
from baton.engine.pools import Pools
from baton.kernels import cuda
from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda import kda_scan
from baton.kernels.cuda.launch import compiling_in_parallel
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory
from baton.kernels.reference.delta_net import scan
from baton.layers.kda import KDAConfig
from baton.parallel.rank import Part
from baton.scheduler.step import JOURNAL_STEPS

HEADS, DIM = 32, 128
DEVICE = torch.device("cuda")
TUNINGS = [{"BLOCK_WARPS": warps, "BLOCK_STAGES": stages} for warps, stages in [(4, 3), (8, 1)]]
TUNINGS += [
    {"BAND": band, "SCAN_WARPS": warps, "SCAN_STAGES": stages}
    for band, warps, stages in [(64, 4, 2), (64, 8, 3), (32, 2, 3), (32, 4, 3), (16, 4, 3)]
]


def make_layer(tokens: int) -> tuple[DeltaInputs, DeltaNetSpec]:
    inner = HEADS * DIM
    qkv, b = randn(tokens, 3 * inner + HEADS).split([3 * inner, HEADS], dim=1)
    shapes = (4, 3 * inner), (HEADS,), (inner,), (DIM,)
    conv, rates, bias, norm = (randn(*shape).float() for shape in shapes)
    spec = DeltaNetSpec(HEADS, HEADS, DIM, DIM, conv, rates.exp(), bias - 4, norm, 1e-5, kda=True)
    return DeltaInputs(qkv, randn(tokens, inner), b, randn(tokens, inner)), spec


def make_memory(sequences: int) -> RecurrentMemory:
    """Of COPIES layers, so that the states outgrow the L2 cache as a model's do."""
    layer = KDAConfig(0, Part(HEADS, DIM), 4, 0).layout("bfloat16", 1)
    layout, _ = union([*[layer] * COPIES, CacheLayout((CacheTensor("page", "uint8", 1, (1,)),))])
    views = Pools(layout, 1, sequences, sequences, DEVICE).views
    return RecurrentMemory(*(view.zero_() for name, view in views.items() if name != "page"))


def in_layer(memory: RecurrentMemory, layer: int) -> RecurrentMemory:
    return RecurrentMemory(*(pool[:, layer] for pool in memory))


def make_batch(tokens: int, rows: int) -> Batch:
    """Decode rows with half-full journals, or else one prompt."""
    batch = Packer(64, tokens, max(rows, 1), 1, DEVICE).batch(
        shape_for(tokens, rows, int(not rows), int(not rows))
    )
    if rows:
        batch.row_start[:] = torch.arange(rows + 1)
        batch.row_seat[:] = batch.row_slot[:] = torch.arange(rows)
        batch.row_journaled[:] = JOURNAL_STEPS // 2
    else:
        batch.chunk_length[:] = batch.segment_length[:] = batch.segment_bounds[:, 1:] = tokens
        batch.scan_index[:], batch.segment_read[:] = torch.arange(tokens), -1
        batch.tile_offset[:] = torch.arange(batch.shape.tiles) * TILE_TOKENS
    return batch


def repeated(run: Callable[[], object]) -> float:
    return micros(lambda: [run() is None for _ in range(COPIES)])


def time_prefill(tokens: int, fla: bool, tune: bool) -> None:
    (x, spec), memory = make_layer(tokens), in_layer(make_memory(1), 0)
    batch, v = make_batch(tokens, 0), randn(tokens, HEADS, DIM)
    q, k = F.normalize(randn(2, tokens, HEADS, DIM), dim=-1)
    log_decay = -(3 * randn(HEADS, DIM).float() - 4 + randn(*v.shape)).exp().clamp(max=30)
    log2_decay, beta = (log_decay / torch.tensor(2.0).log()).half(), x.b.float().sigmoid()
    start = torch.zeros_like(memory.state[0])
    expected, _ = scan(q.float() * DIM**-0.5, k.float(), v.float(), log_decay, beta, start)

    def ours() -> Callable[[], torch.Tensor]:
        """On copies, since it overwrites them. Only its first result means anything."""
        copies = (each.clone() for each in (q, k, v, log2_decay))
        return partial(kda_scan.scan, *copies, beta, memory.state, batch)

    def report(name: str, run: Callable[[], torch.Tensor]) -> None:
        error = (run() - expected).norm() / expected.norm()
        print(f"{tokens} tokens, {name}: {repeated(run)} µs, error {error:.4f}", flush=True)

    report("Baton's scan", ours())
    spent = repeated(partial(cuda.delta_net, x, spec, memory, batch))
    print(f"{tokens} tokens, Baton's scan, convolution and gated norm: {spent} µs", flush=True)
    with compiling_in_parallel():
        for settings in TUNINGS * tune:
            with patch.multiple(kda_scan, **settings):
                ours()()
    for settings in TUNINGS * tune:
        with patch.multiple(kda_scan, **settings):
            try:
                report(str(settings), ours())
            except OutOfResources as error:
                print(f"{settings}: {error}")
    if fla:
        from fla.ops.kda import chunk_kda

        inputs = [each[None] for each in (q, k, v, log_decay, beta)]
        options = {"initial_state": start[None], "output_final_state": True, "state_v_first": True}
        report("FLA's scan", lambda: chunk_kda(*inputs, **options)[0][0])


def time_decode(rows: int, fla: bool) -> None:
    (x, spec), memory, batch = make_layer(rows), make_memory(rows), make_batch(rows, rows)
    layers = [in_layer(memory, layer) for layer in range(COPIES)]
    full = torch.full_like(batch.row_seat, JOURNAL_STEPS)
    journals = torch.stack([batch.row_seat, batch.row_slot, full], dim=1)

    def settle() -> None:
        cuda.settle_state(memory, journals)
        cuda.settle_window(memory.window, memory.ring, journals)

    spent = micros(lambda: [cuda.delta_net(x, spec, each, batch) for each in layers])
    print(f"{rows} rows, Baton: {spent + micros(settle) / JOURNAL_STEPS:.1f} µs", flush=True)
    if fla:
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

        step = partial(
            fused_recurrent_kda_fwd,
            *(*randn(4, rows, 1, HEADS, DIM), randn(rows, 1, HEADS)),
            *(spec.decay_rate.log(), spec.dt_bias),
            state_v_first=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        states = [each.state[:rows].contiguous() for each in layers]
        print(f"{rows} rows, FLA: {micros(lambda: [step(each) for each in states])} µs", flush=True)


@torch.inference_mode()
def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",") if part]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=numbers, default=[1024, 8192], help="multiples of 64")
    parser.add_argument("--rows", type=numbers, default=[1, 32, 128])
    parser.add_argument("--tune", action="store_true", help="also time other settings of the scan")
    parser.add_argument("--without-fla", action="store_true")
    options = parser.parse_args()
    fla = not options.without_fla and importlib.util.find_spec("fla") is not None
    torch.cuda.set_stream(torch.cuda.Stream())
    for rows in options.rows:
        time_decode(rows, fla)
    for tokens in options.tokens:
        time_prefill(tokens, fla, options.tune)


if __name__ == "__main__":
    main()
