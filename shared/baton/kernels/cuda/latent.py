"""Latent attention: norm, rotate and store, absorb the queries, attend, and make the values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.cuda import attend_expanded as expanded
from baton.kernels.cuda import attend_planned as planned
from baton.kernels.cuda.attend_chosen import attend_chosen
from baton.kernels.cuda.attend_latents import attend_latent_chunks, attend_latent_rows
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.pages import storable, store
from baton.kernels.cuda.tiling import FEW_ROWS
from baton.kernels.latent import Chosen, Latents, LatentSpec

HEADS_AT_ONCE = 16


def latent_attention(
    q: Tensor, x: Tensor, spec: LatentSpec, pages: Latents, batch: Batch, chosen: Chosen | None
) -> Tensor:
    q = q.unflatten(1, (len(spec.up), -1))
    q_shared = _rotate_and_store(q, x, spec, pages, batch)
    kernel, apart = None if chosen else planned.kernel_for(q, pages), batch.long_chunk
    fast_absorbed = kernel is not None and pages.latent.itemsize > 1
    if chosen or (apart and not expanded.suits(spec, apart, fast_absorbed)):
        apart = None
    queries = Latents(by_head(q[..., : spec.key_dim], spec.key_up), q_shared)
    factors = spec.score_scale * spec.page_scale, spec.page_scale
    if chosen:
        found = attend_chosen(queries, pages, chosen, *factors)
    else:
        found = _attend_all(kernel, queries, pages, batch, factors, apart.number if apart else None)
    del queries  # these two are a step's largest tensors
    out = by_head(found, spec.value_up.mT)
    del found
    if apart:
        expanded.attend_expanded(q, q_shared, spec, pages, batch.pages, apart, out)
    return out.flatten(1)


def _attend_all(
    kernel: planned.Kernel | None,
    queries: Latents,
    pages: Latents,
    batch: Batch,
    factors: tuple[float, float],
    skipped: int | None,
) -> Tensor:
    found, shape = torch.empty_like(queries.latent), batch.shape
    arguments = queries, pages, batch, found, *factors
    if shape.chunks and kernel:
        planned.attend_planned(kernel, *arguments, rows=False, skipped=skipped)
    elif shape.chunks:
        attend_latent_chunks(*arguments, skipped)
    if shape.rows and kernel and planned.suits_rows(shape, pages):
        planned.attend_planned(kernel, *arguments, rows=True)
    elif shape.rows:
        attend_latent_rows(*arguments)
    return found


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]."""
    (tokens, heads, inputs), outputs = x.shape, matrices.shape[2]
    out = x.new_empty((tokens, heads, outputs))
    if tokens > FEW_ROWS:
        torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out
    depth = max(triton.next_power_of_2(inputs), 16)
    columns = max(min(triton.next_power_of_2(outputs), (1 << 14) // depth), 16)
    launch(
        _by_head,
        (triton.cdiv(outputs, columns), heads, triton.cdiv(tokens, 16)),
        *(x, matrices, out, tokens, *x.stride()[:2], *matrices.stride()),
        INPUTS=inputs,
        OUTPUTS=outputs,
        DEPTH=depth,
        COLUMNS=columns,
        ROWS=16,
    )
    return out


def require_width(key: str, width: int, most: int) -> None:
    if width & (width - 1) or not 16 <= width <= most:
        raise SetupError(f"The GPU kernels do not take {key}={width}: use --device cpu.")


def _rotate_and_store(
    q: Tensor, x: Tensor, spec: LatentSpec, pages: Latents, batch: Batch
) -> Tensor:
    """Put the step's latents and shared keys in their pages; return the queries for those."""
    assert pages.shared is not None
    (tokens, heads, _), (_, page, dim), shared = q.shape, pages.latent.shape, pages.shared.shape[2]
    require_width("kv_lora_rank", dim, 512)
    require_width("qk_rope_head_dim", shared, 64)
    out = q.new_empty((tokens, heads, shared))
    launch(
        _store_latents,
        (tokens, 1 + triton.cdiv(heads, HEADS_AT_ONCE)),
        *(q, x, out, storable(pages.latent), storable(pages.shared), spec.norm, spec.rotation),
        *(batch.rotary, batch.entry, q.stride(0), x.stride(0), pages.latent.stride(0)),
        *(spec.eps, 1 / spec.page_scale),
        HEADS=heads,
        KEY=spec.key_dim,
        DIM=dim,
        SHARED=shared,
        PAGE=page,
        BLOCK=HEADS_AT_ONCE,
    )
    return out


@triton.jit
def turning(rotation, row, d, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr):
    """RoPE makes channel d of cos times itself and sin times its partner. It gives those three."""
    if rotation is None:
        return tl.full(d.shape, 1.0, tl.float32), tl.zeros(d.shape, tl.float32), d
    else:
        HALF: tl.constexpr = TURNED // 2
        if INTERLEAVED:
            pair, second, partner = d // 2, d % 2 == 1, d ^ 1
        else:
            pair, second, partner = d % HALF, d >= HALF, (d + HALF) % TURNED
        angles = rotation + row.to(tl.int64) * TURNED + pair
        sin = tl.load(angles + HALF, d < TURNED, other=0.0)
        return tl.load(angles, d < TURNED, other=1.0), tl.where(second, sin, -sin), partner


@triton.jit
def turned(where, wanted, d, cos, sin, partner):
    """The rows that begin at a column of addresses."""
    own = tl.load(where + d[None, :], wanted, other=0.0).to(tl.float32)
    other = tl.load(where + partner[None, :], wanted, other=0.0).to(tl.float32)
    return own * cos[None, :] + other * sin[None, :]


@triton.jit
def _store_latents(
    q, x, out, latent, shared, norm, rotation, rotary, entry, q_stride, x_stride, page_stride,
    eps, gain,
    HEADS: tl.constexpr, KEY: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, d, s = tl.program_id(0).to(tl.int64), tl.arange(0, DIM), tl.arange(0, SHARED)
    cos, sin, partner = turning(rotation, tl.load(rotary + token), s, SHARED, True)
    place, weight = tl.load(entry + token), tl.load(norm + d)
    wait(OVERLAP)
    release(OVERLAP)
    if tl.program_id(1) == 0:
        own, page_start = x + token * x_stride, (place // PAGE).to(tl.int64) * page_stride
        values = tl.load(own + d).to(tl.float32)
        key = tl.load(own + DIM + s) * cos + tl.load(own + DIM + partner) * sin
        values *= tl.rsqrt(tl.sum(values * values) / DIM + eps) * weight
        store(latent + page_start + place % PAGE * DIM + d, values, gain)
        store(shared + page_start + place % PAGE * SHARED + s, key, gain)
    else:
        head = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        asked = q + token * q_stride + head * (KEY + SHARED) + KEY
        queries = turned(asked, head < HEADS, s, cos, sin, partner)
        tl.store(out + (token * HEADS + head) * SHARED + s[None, :], queries, head < HEADS)


@triton.jit(do_not_specialize=["tokens"])
def _by_head(
    x, w, out, tokens, x_stride, x_head_stride, w_head_stride, input_stride, output_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    n, k = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    head, token = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    # The weights do not depend on the kernel before, so they load while it ends.
    own = w + head * w_head_stride + k[:, None] * input_stride + n * output_stride
    matrix = tl.load(own, (k < INPUTS)[:, None] & (n < OUTPUTS), other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    rows = x + token * x_stride + head * x_head_stride + k[None, :]
    found = tl.dot(tl.load(rows, (token < tokens) & (k < INPUTS)[None, :], other=0.0), matrix)
    outs = out + (token * tl.num_programs(1) + head) * OUTPUTS + n
    tl.store(outs, found, (token < tokens) & (n < OUTPUTS))
