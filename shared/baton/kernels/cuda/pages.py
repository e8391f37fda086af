"""Writes and reads a head's keys or values in pages, which may be FP8.

FP8 is read as 16-bit words and widened by moving bits, which leaves a head's even dimensions before
its odd ones, and all too small by SHRUNK. So the queries and the results take that order too, and
the arithmetic is in float16, whose range has room for that factor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.widen import round_to_fp8, shrunk_fp8
from baton.kernels.matrix import FP8

SHRUNK = 2.0**8


def storable(pool: Tensor) -> Tensor:
    return pool.view(torch.uint8) if pool.dtype == FP8 else pool


def loadable(pool: Tensor) -> tuple[Tensor, float]:
    """Also what `widen` leaves its numbers too small by."""
    return (pool.view(torch.int16), SHRUNK) if pool.dtype == FP8 else (pool, 1.0)


@triton.jit
def store(where, head, gain):
    if where.dtype.element_ty == tl.uint8:
        tl.store(where, round_to_fp8(head.to(tl.float32) * gain))
    else:
        tl.store(where, head)


@triton.jit
def load_queries(where, wanted, pool):
    """`where` is [queries, head_dim] in the usual order, which the result need not have."""
    queries = tl.load(where, wanted, other=0.0)
    if pool.dtype.element_ty == tl.int16:
        pairs = queries.reshape(where.shape[0], where.shape[1] // 2, 2)
        queries = pairs.permute(0, 2, 1).reshape(where.shape)
        if queries.dtype != tl.float32:
            queries = queries.to(tl.float16)
    return queries


@triton.jit
def widen(loaded, queries):
    return shrunk_fp8(loaded, queries.dtype) if loaded.dtype == tl.int16 else loaded


@triton.jit
def in_order(found, pool):
    """[queries, head_dim] of results, back in the usual order."""
    if pool.dtype.element_ty == tl.int16:
        halves = found.reshape(found.shape[0], 2, found.shape[1] // 2)
        found = halves.permute(0, 2, 1).reshape(found.shape)
    return found
