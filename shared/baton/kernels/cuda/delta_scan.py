"""One round of the gated delta rule: each segment from the slot it reads to the slot it writes."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, wait

log = logging.getLogger(__name__)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    states: Tensor,
    bounds: Tensor,
    reads: Tensor,
    writes: Tensor,
    out: Tensor,
) -> None:
    _, heads, dim = v.shape
    if dim == 128 and v.is_cuda and (chunked := _flashinfer()):
        chunked(
            *(q, k, v, decay, beta),
            initial_state=states,
            output_state=states,
            output_final_state=True,
            cu_seqlens=bounds,
            state_indices=reads,
            output_state_indices=writes,
            output=out,
            use_cp=False,
        )
        return
    block = min(dim, 16)
    launch(
        _token_by_token,
        (dim // block, heads, len(reads)),
        *(q, k, v, decay, beta, states, bounds, reads, writes, out, states.stride(0)),
        KEY_HEADS=k.shape[1],
        HEADS=heads,
        DIM=dim,
        BLOCK=block,
        num_warps=2,
    )


@cache
def _flashinfer() -> Callable[..., Any] | None:
    try:
        from flashinfer.gdn_prefill import chunk_gated_delta_rule
    except ImportError:
        log.warning("Prefill will be slow without FlashInfer: install Baton's [cuda] extra.")
        return None
    return chunk_gated_delta_rule


@triton.jit
def _token_by_token(
    q, k, v, decay, beta, states, bounds, reads, writes, out, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    head, segment = tl.program_id(1), tl.program_id(2)
    first, last = tl.load(bounds + segment), tl.load(bounds + segment + 1)
    if first == last:
        return
    d, e = tl.arange(0, DIM)[None, :], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cells = states + (head * DIM + e[:, None]) * DIM + d
    read = tl.load(reads + segment).to(tl.int64)
    state = tl.load(cells + read * slot_stride, read >= 0, other=0.0)
    for token in tl.range(first, last, num_stages=4):
        own, shared = token * HEADS + head, token * KEY_HEADS + head // (HEADS // KEY_HEADS)
        key = tl.load(k + shared * DIM + d).to(tl.float32)
        query = tl.load(q + shared * DIM + d).to(tl.float32)
        state *= tl.load(decay + own)
        update = tl.load(beta + own) * (tl.load(v + own * DIM + e) - tl.sum(state * key, 1))
        state += update[:, None] * key
        tl.store(out + own * DIM + e, tl.sum(state * query, 1) * DIM**-0.5)
    tl.store(cells + tl.load(writes + segment).to(tl.int64) * slot_stride, state)
