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
    q = rotate_and_store(x, spec, keys, values, batch)
    out, lengths = torch.zeros_like(q), batch.row_start.diff()
    tokens, first = int(batch.row_start[-1]), spec.first_position
    if tokens > 1 and batch.shape.width == 1:
        _attend_rows(q[:tokens], keys, values, batch, first, out)
    elif tokens:
        rows = batch.row_start[:-1], lengths, batch.row_position, batch.row_pages
        _attend_runs(q, keys, values, rows, batch.pages, first, out)
    if batch.shape.chunks:
        chunks = batch.chunk_start, batch.chunk_length, batch.chunk_position, batch.chunk_pages
        _attend_runs(q, keys, values, chunks, batch.pages, 0, out)
    out = out.flatten(1).mul_(spec.value_scale)
    if spec.gated:
        out *= x[:, (spec.heads + 2 * spec.kv_heads) * spec.head_dim :].sigmoid()
    return out


def rotate_and_store(
    x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch
) -> Tensor:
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
    return q


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _attend_rows(
    q: Tensor, keys: Tensor, values: Tensor, batch: Batch, first: int, out: Tensor
) -> None:
    """Many rows of one token."""
    page_tokens, kv_heads = keys.shape[1:3]
    lengths, first_page = batch.position[: len(q)] + 1, batch.row_pages
    longest_first = lengths.argsort(descending=True)
    while len(longest_first):
        longest = int(lengths[longest_first[0]])
        size = max(GROUP_TOKENS // longest, 1)
        rows, longest_first = longest_first[:size], longest_first[size:]
        wanted = torch.arange(first, longest, device=q.device)
        # Padding repeats the row's last position, so that no stale memory is ever read.
        at = torch.minimum(wanted, lengths[rows, None] - 1)
        page, offset = batch.pages[first_page[rows, None] + at // page_tokens], at % page_tokens
        out[rows] = F.scaled_dot_product_attention(
            q[rows].unflatten(1, (kv_heads, -1)),
            keys[page, offset].to(q.dtype).transpose(1, 2),
            values[page, offset].to(q.dtype).transpose(1, 2),
            attn_mask=(at == wanted)[:, None, None],
        ).flatten(1, 2)


def _attend_runs(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    runs: tuple[Tensor, ...],
    all_pages: Tensor,
    first: int,
    out: Tensor,
) -> None:
    """Each run of one sequence's tokens by itself: a chunk, a row with drafts, or a lone row."""
    page_tokens, kv_heads = keys.shape[1:3]
    for start, length, position, first_page in torch.stack(runs, dim=1).tolist():
        if not length:
            continue
        own, end = slice(start, start + length), position + length
        pages = all_pages[first_page : first_page - (-end // page_tokens)]
        k, v = (
            pool[pages].flatten(0, 1)[first:end].to(q.dtype).transpose(0, 1)[None]
            for pool in (keys, values)
        )
        if length == 1:  # a mask, and heads of keys repeated, would cost more than its attention
            grouped = q[own].unflatten(1, (kv_heads, -1))
            out[own] = F.scaled_dot_product_attention(grouped, k, v).flatten(1, 2)
            continue
        mask = None
        if position:
            mask = q.new_ones((length, end - first), dtype=torch.bool).tril_(position - first)
        out[own] = F.scaled_dot_product_attention(
            q[own].transpose(0, 1)[None], k, v, mask, is_causal=mask is None, enable_gqa=True
        )[0].transpose(0, 1)
