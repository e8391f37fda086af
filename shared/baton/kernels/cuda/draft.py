"""Chooses a draft without reading the whole head, which would be most of its cost.

A 4-bit copy of the head scores every token. The tokens are dealt into CLASSES by their ids, the
best of each class is scored again by the head itself, and the best of those is the draft.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.linear import ordered
from baton.kernels.cuda.norm import Rows
from baton.kernels.cuda.product import product
from baton.kernels.matrix import Matrix

CLASSES = tl.constexpr(128)
TOGETHER = tl.constexpr(16)  # classes for one program: their scores fill a sector of memory


def draft(x: Tensor, head: Matrix, rough: Matrix | None, out: Tensor) -> None:
    rows, vocab = len(x), head.outputs
    scores = x.new_empty((rows, vocab), dtype=x.dtype if rough else torch.float32)
    product(ordered(Rows(x), rough or head), rough or head, scores)
    best = x.new_empty((rows, CLASSES.value), dtype=torch.float32)
    ids = torch.empty_like(best, dtype=torch.int32)
    launch(
        _shortlist,
        (CLASSES.value // TOGETHER.value, rows),
        *(scores, x, head.values if rough else None, best, ids),
        VOCAB=vocab,
        WIDTH=x.shape[1],
        num_warps=8,
    )
    launch(_choose, (rows,), best, ids, out, STRIDE=out.stride(0), VOCAB=vocab, num_warps=1)


@triton.jit
def _shortlist(
    scores, x, head, best, ids, VOCAB: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr
):
    BLOCK: tl.constexpr = 512
    wait(OVERLAP)
    release(OVERLAP)
    row, own = tl.program_id(1), tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    offsets = tl.arange(0, BLOCK)[:, None] * CLASSES + own[None, :]
    peaks, tokens = tl.full(offsets.shape, float("-inf"), tl.float32), offsets
    for first in range(0, VOCAB, BLOCK * CLASSES):
        token = first + offsets
        found = tl.load(scores + row * VOCAB + token, token < VOCAB, other=float("-inf"))
        peaks, tokens = tl.maximum(peaks, found), tl.where(found > peaks, token, tokens)
    peak = tl.max(peaks, 0)
    chosen = tl.min(tl.where(peaks == peak[None, :], tl.minimum(tokens, VOCAB - 1), VOCAB - 1), 0)
    if head is not None:
        total = tl.zeros((TOGETHER, BLOCK), tl.float32)
        for first in tl.static_range(0, WIDTH, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            weights = tl.load(head + chosen.to(tl.int64)[:, None] * WIDTH + at, at < WIDTH, 0.0)
            total += weights * tl.load(x + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
        peak = tl.sum(total, 1)
    tl.store(best + row * CLASSES + own, peak)
    tl.store(ids + row * CLASSES + own, chosen)


@triton.jit(do_not_specialize=["out"])
def _choose(best, ids, out, STRIDE: tl.constexpr, VOCAB: tl.constexpr, OVERLAP: tl.constexpr):
    wait(OVERLAP)
    release(OVERLAP)
    own = tl.program_id(0) * CLASSES + tl.arange(0, CLASSES)
    scores = tl.load(best + own)
    token = tl.min(tl.where(scores == tl.max(scores), tl.load(ids + own), VOCAB - 1))
    tl.store(out + tl.program_id(0) * STRIDE, token)
