"""Sampling by Gumbel-max, with noise that depends on the request and never on the batch."""

import torch
from torch import Tensor

from baton.kernels.batch import SampleBatch
from baton.kernels.interface import NOT_FINITE

_LOW_32 = 0xFFFFFFFF


def sample(logits: Tensor, batch: SampleBatch, newest: Tensor, out: Tensor) -> None:
    best, tokens = logits.max(-1)
    finite = best.isfinite()
    sampled = [] if batch.greedy else ((batch.temperature > 0) & finite).nonzero()[:, 0].split(8)
    for rows in sampled:  # a few at a time, to stay in the processor's cache
        scaled = (logits[rows] - best[rows, None]) / batch.temperature[rows, None]
        floor = _floor(scaled, batch.top_k[rows], batch.top_p[rows], batch.min_p[rows])
        noise = gumbel(batch.key_low[rows], batch.key_high[rows], logits.shape[1])
        tokens[rows] = torch.where(scaled >= floor, scaled + noise, -torch.inf).argmax(-1)
    newest[batch.seat] = torch.where(finite, tokens, 0).to(newest.dtype)
    out.copy_(torch.where(finite, tokens, NOT_FINITE))


def gumbel(key_low: Tensor, key_high: Tensor, vocab: int) -> Tensor:
    low, high = (key.long()[:, None] & _LOW_32 for key in (key_low, key_high))
    bits = _mix(_mix(torch.arange(vocab, device=low.device) ^ low) ^ high)
    # Small values win, and float32 resolves those best.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)


def _floor(scaled: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The least scaled logit that each row allows. A row's greatest is 0."""
    floor = min_p.log()[:, None]
    if not ((top_k > 0) | (top_p < 1)).any():
        return floor
    vocab = scaled.shape[1]
    ranked = scaled.sort(-1, descending=True).values
    kth = ranked.gather(
        1, torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long()[:, None] - 1
    )
    mass = torch.where(ranked >= kth, ranked.exp(), 0).double()
    above = mass.cumsum(-1) - mass
    kept = (above < top_p[:, None] * mass.sum(-1, keepdim=True)).sum(-1, keepdim=True).clamp(min=1)
    nucleus = torch.where(top_p[:, None] < 1, ranked.gather(1, kept - 1), -torch.inf)
    return floor.maximum(kth).maximum(nucleus)
