"""Causal attention over pages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.interface import AttentionSpec
from baton.kernels.matrix import FP8, to_fp8
from baton.kernels.reference.linear import rms

# Decode rows are attended in groups whose padded contexts add up to at most this many tokens.
GROUP_TOKENS = 1 << 15


def attention(x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    heads, kv_heads, page_tokens = spec.heads, spec.kv_heads, keys.shape[1]
    x = x.unflatten(-1, (-1, spec.head_dim))
    qk, v = x[:, : heads + kv_heads], x[:, heads + kv_heads : heads + 2 * kv_heads]
    if spec.q_norm is not None and spec.k_norm is not None:
        weight = torch.cat([spec.q_norm.expand(heads, -1), spec.k_norm.expand(kv_heads, -1)])
        qk = rms(qk, spec.eps) * weight
    q, k = _rotate(qk, spec.rotation[batch.rotary]).split([heads, kv_heads], dim=1)
    q = (q * (spec.query_scale * spec.key_scale)).to(x.dtype)
    if keys.dtype == FP8:
        k, v = to_fp8(k / spec.key_scale), to_fp8(v.float() / spec.value_scale)
    page, offset = batch.entry // page_tokens, batch.entry % page_tokens
    keys[page, offset], values[page, offset] = k.to(keys.dtype), v

    out = torch.zeros_like(q)
    if (rows := int(batch.row_count)) == 1:
        _attend_row(q[:1], keys, values, batch, out)
    elif rows:
        _attend_rows(q[:rows], keys, values, batch, out)
    if batch.shape.chunks:
        _attend_chunks(q, keys, values, batch, out)
    out *= spec.value_scale
    if spec.gated:
        out *= x[:, heads + 2 * kv_heads :].sigmoid()
    return out.flatten(1)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _context(pool: Tensor, pages: Tensor, length: int, q: Tensor) -> Tensor:
    """[kv_heads, length, head_dim]."""
    return pool[pages].flatten(0, 1)[:length].to(q.dtype).transpose(0, 1)


def _attend_row(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
    """A lone stream needs no sorting, padding or mask, which would cost more than its attention."""
    page_tokens, kv_heads = keys.shape[1:3]
    context, first_page = int(batch.position[0]) + 1, int(batch.span_pages[int(batch.row_spans[0])])
    pages = batch.pages[first_page : first_page - (-context // page_tokens)]
    k, v = (_context(pool, pages, context, q)[None] for pool in (keys, values))
    out[:1] = F.scaled_dot_product_attention(q.unflatten(1, (kv_heads, -1)), k, v).flatten(1, 2)


def _attend_rows(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
    page_tokens, kv_heads = keys.shape[1:3]
    lengths = batch.position[: len(q)] + 1
    first_page = batch.span_pages[batch.row_spans[: len(q)]]
    longest_first = lengths.argsort(descending=True)
    while len(longest_first):
        longest = int(lengths[longest_first[0]])
        size = max(GROUP_TOKENS // longest, 1)
        rows, longest_first = longest_first[:size], longest_first[size:]
        wanted = torch.arange(longest, device=q.device)
        # Padding repeats the row's last position, so that no stale memory is ever read.
        at = torch.minimum(wanted, lengths[rows, None] - 1)
        page, offset = batch.pages[first_page[rows, None] + at // page_tokens], at % page_tokens
        out[rows] = F.scaled_dot_product_attention(
            q[rows].unflatten(1, (kv_heads, -1)),
            keys[page, offset].to(q.dtype).transpose(1, 2),
            values[page, offset].to(q.dtype).transpose(1, 2),
            attn_mask=(at == wanted)[:, None, None],
        ).flatten(1, 2)


def _attend_chunks(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, out: Tensor) -> None:
    page_tokens = keys.shape[1]
    columns = (batch.chunk_start, batch.chunk_length, batch.chunk_position, batch.chunk_pages)
    for start, length, position, first_page in torch.stack(columns, dim=1).tolist():
        if not length:
            continue
        context = position + length
        pages = batch.pages[first_page : first_page - (-context // page_tokens)]
        k, v = (_context(pool, pages, context, q) for pool in (keys, values))
        mask = None
        if position:
            mask = torch.ones(length, context, dtype=torch.bool, device=q.device).tril_(position)
        out[start : start + length] = F.scaled_dot_product_attention(
            q[start : start + length].transpose(0, 1)[None],
            k[None],
            v[None],
            attn_mask=mask,
            is_causal=mask is None,
            enable_gqa=True,
        )[0].transpose(0, 1)
