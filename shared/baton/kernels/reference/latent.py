"""Attention over latent pages: over all of a sequence's, or over the entries that were chosen."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.latent import Chosen, Latents, LatentSpec
from baton.kernels.matrix import FP8, to_fp8
from baton.kernels.reference.linear import rms

AT_ONCE = 1 << 22  # numbers in the largest tensor that a group of tokens makes


def latent_attention(
    q: Tensor, x: Tensor, spec: LatentSpec, pages: Latents, batch: Batch, chosen: Chosen | None
) -> Tensor:
    assert pages.shared is not None
    latent, shared = x.split([len(spec.norm), pages.shared.shape[2]], dim=1)
    store(pages.latent, rms(latent, spec.eps) * spec.norm / spec.page_scale, batch)
    store(pages.shared, turn(shared[:, None], spec.rotation, batch)[:, 0] / spec.page_scale, batch)
    q = q.unflatten(1, (len(spec.up), -1))
    queries = Latents(
        torch.einsum("thk,hkl->thl", q[..., : spec.key_dim], spec.key_up),
        turn(q[..., spec.key_dim :], spec.rotation, batch).to(q.dtype),
    )
    scale = spec.score_scale * spec.page_scale
    if chosen:
        found = attend_chosen(queries, pages, chosen, scale, spec.page_scale)
    else:
        found = _attend_all(queries, pages, batch, scale) * spec.page_scale
    return torch.einsum("thl,hvl->thv", found, spec.value_up).flatten(1)


def attend_chosen(
    queries: Latents, pages: Latents, chosen: Chosen, scale: float, gain: float
) -> Tensor:
    q, out = _joined(queries), torch.zeros_like(queries.latent)
    at_once = max(AT_ONCE // (chosen.entries.shape[1] * q.shape[2]), 1)
    for tokens in chosen.counts.nonzero()[:, 0].split(at_once):
        keys, seen = _gather(pages, chosen, tokens)
        shares = (q[tokens] @ keys.mT * scale).masked_fill_(~seen[:, None], -torch.inf).softmax(-1)
        out[tokens] = (shares @ keys[..., : out.shape[2]] * gain).to(out.dtype)
    return out


def turn(x: Tensor, rotation: Tensor | None, batch: Batch, interleaved: bool = True) -> Tensor:
    """RoPE on the first channels of [tokens, heads, channels], in float32."""
    x = x.to(torch.float32, copy=True)
    if rotation is not None:
        cos, sin = rotation[batch.rotary, None].chunk(2, dim=-1)
        turning = x[..., : rotation.shape[1]]
        a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x


def store(pool: Tensor, x: Tensor, batch: Batch) -> None:
    size = pool.shape[1]
    x = to_fp8(x) if pool.dtype == FP8 else x.to(pool.dtype)
    pool[batch.entry // size, batch.entry % size] = x


def runs(batch: Batch, page_tokens: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Of each decode row and each chunk: its tokens, their positions, and its sequence's pages."""
    rows = batch.row_start[:-1], batch.row_start.diff(), batch.row_position, batch.row_pages
    chunks = batch.chunk_start, batch.chunk_length, batch.chunk_position, batch.chunk_pages
    for columns in rows, chunks:
        for start, length, position, first_page in torch.stack(columns, dim=1).tolist():
            if length:
                nth = torch.arange(length, device=batch.pages.device)
                end = first_page - (-(position + length) // page_tokens)
                yield start + nth, position + nth, batch.pages[first_page:end]


def _joined(latents: Latents) -> Tensor:
    return torch.cat([each.float() for each in latents if each is not None], dim=-1)


def _read(pages: Latents, *index: Tensor) -> Tensor:
    return _joined(
        Latents(pages.latent[index], None if pages.shared is None else pages.shared[index])
    )


def _gather(pages: Latents, chosen: Chosen, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's entries, with zeros where it has no more, and which are real."""
    counts, size = chosen.counts[tokens], pages.latent.shape[1]
    seen = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
    entries = chosen.entries[tokens, : seen.shape[1]] * seen
    keys = _read(pages, entries // size, entries % size)
    return keys.masked_fill_(~seen[..., None], 0), seen


def _attend_all(queries: Latents, pages: Latents, batch: Batch, scale: float) -> Tensor:
    q, out = _joined(queries), torch.zeros_like(queries.latent)
    for tokens, positions, own in runs(batch, pages.latent.shape[1]):
        keys = _read(pages, own).flatten(0, 1)
        size = max(AT_ONCE // (len(keys) * q.shape[1]), 1)
        for group, at in zip(tokens.split(size), positions.split(size), strict=True):
            seen = keys[: int(at[-1]) + 1]
            later = torch.arange(len(seen), device=at.device) > at[:, None, None]
            shares = (q[group] @ seen.T * scale).masked_fill_(later, -torch.inf).softmax(-1)
            out[group] = (shares @ seen[:, : out.shape[2]]).to(out.dtype)
    return out
