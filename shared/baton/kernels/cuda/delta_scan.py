"""One round of the gated delta rule: each segment from the slot it reads to the slot it writes."""

import logging
from typing import Any

import torch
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
    if dim == 128 and _flashinfer.run(
        *(q, k, v, decay, beta),
        initial_state=states,
        output_state=states,
        output_final_state=True,
        cu_seqlens=bounds,
        state_indices=reads,
        output_state_indices=writes,
        output=out,
        use_cp=False,
    ):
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


class _FlashInferScan:
    """Given up at its first failure, which comes in the warm-up, where every shape is run."""

    def __init__(self) -> None:
        self.usable = torch.cuda.is_available()

    def run(self, *arguments: Tensor, **keywords: Any) -> bool:
        """False if the scan is left to the caller."""
        if not self.usable:
            return False
        try:
            from flashinfer.gdn_prefill import chunk_gated_delta_rule

            chunk_gated_delta_rule(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it finds out at the call that it has no kernel for a chip
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            log.warning("Prefill will be slow, because FlashInfer's scan does not run: %s", reason)
            self.usable = False
        return self.usable


_flashinfer = _FlashInferScan()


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
