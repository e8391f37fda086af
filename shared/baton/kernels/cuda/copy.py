"""A copy by the processors, within the device or between it and pinned host memory.

A copy engine serves one stream for as long as that has work. So a step's own small copy would wait
there for all of a prefix on its way from host memory: 19 ms for 30,000 tokens on an H100.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


def copy_words(target: Tensor, source: Tensor) -> None:
    """Both are contiguous, and whole 32-bit words."""
    target, source = (t.as_strided([t.numel()], [1]).view(torch.int32) for t in (target, source))
    _copy[(triton.cdiv(len(source), BLOCK),)](target, source, len(source), BLOCK)


@triton.jit(do_not_specialize=["target", "source", "size"])
def _copy(target, source, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < size), at < size)
