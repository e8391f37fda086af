"""Causal attention over pages: norm, rotate and store, then attend for decode rows and chunks."""

import triton
import triton.language as tl
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.cuda.attend_chunks import attend_chunks
from baton.kernels.cuda.attend_long import attend_long, start_compiling
from baton.kernels.cuda.attend_rows import attend_rows
from baton.kernels.cuda.launch import compiling, launch, release, wait
from baton.kernels.cuda.pages import storable, store
from baton.kernels.interface import AttentionSpec


def attention(x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    if compiling():
        start_compiling(x, spec.head_dim)
    q = rotate_and_store(x, spec, keys, values, batch)
    gate = x[:, (spec.heads + 2 * spec.kv_heads) * spec.head_dim :] if spec.gated else None
    out, gain = x.new_empty((len(x), spec.heads * spec.head_dim)), spec.value_scale
    if batch.shape.chunks:
        apart = attend_long(q, gate, keys, values, batch, out, gain) and batch.long_chunk
        attend_chunks(q, gate, keys, values, batch, out, gain, apart.number if apart else None)
    if batch.shape.rows:
        attend_rows(q, gate, keys, values, batch, out, gain, spec.first_position)
    return out


def rotate_and_store(
    x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch
) -> Tensor:
    """Put the step's keys and values in their pages, and return its queries."""
    if spec.head_dim not in (16, 32, 64, 128, 256):
        raise SetupError(f"The GPU kernels do not take head_dim={spec.head_dim}: use --device cpu.")
    q = x.new_empty((len(x), spec.heads, spec.head_dim))
    block = 8
    launch(
        _rotate_and_store,
        (triton.cdiv(len(x), block), spec.heads + 2 * spec.kv_heads),
        *(x, q, storable(keys), storable(values), spec.rotation, spec.q_norm, spec.k_norm),
        *(batch.rotary, batch.entry, len(x), x.stride(0), keys.stride(0), spec.eps),
        *(spec.query_scale * spec.key_scale, 1 / spec.key_scale, 1 / spec.value_scale),
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        DIM=spec.head_dim,
        HALF=spec.rotation.shape[1] // 2,
        PAGE=keys.shape[1],
        BLOCK=block,
    )
    return q


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    x, q, keys, values, rotation, q_norm, k_norm, position, entry,
    tokens, x_stride, page_stride, eps, query_scale, key_gain, value_gain,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, d = tl.program_id(1), tl.arange(0, DIM)
    token = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tokens - 1)
    place = tl.load(entry + token)
    stored = (place // PAGE).to(tl.int64) * page_stride + place % PAGE * KV_HEADS * DIM
    turning = (d < 2 * HALF)[None, :]
    angles = rotation + tl.load(position + token)[:, None] * 2 * HALF + (d % HALF)[None, :]
    cos = tl.load(angles, turning, other=1.0)
    sin = tl.load(angles + HALF, turning, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)

    source = x + token.to(tl.int64)[:, None] * x_stride + head * DIM
    own = tl.load(source + d[None, :])
    if head >= HEADS + KV_HEADS:
        store(values + stored[:, None] + (head - HEADS - KV_HEADS) * DIM + d, own, value_gain)
    else:
        partner = (1 - d // HALF % 2) * HALF + d % HALF
        mine = own.to(tl.float32)
        other = tl.load(source + partner[None, :], turning, other=0.0).to(tl.float32)
        if q_norm is not None:
            weight = q_norm if head < HEADS else k_norm
            scale = tl.rsqrt(tl.sum(mine * mine, 1) / DIM + eps)[:, None]
            mine *= scale * tl.load(weight + d)[None, :]
            other *= scale * tl.load(weight + partner)[None, :]
        turned = mine * cos + tl.where((d < HALF)[None, :], -other, other) * sin
        if head < HEADS:
            tl.store(q + (token[:, None] * HEADS + head) * DIM + d[None, :], turned * query_scale)
        else:
            store(keys + stored[:, None] + (head - HEADS) * DIM + d, turned, key_gain)
