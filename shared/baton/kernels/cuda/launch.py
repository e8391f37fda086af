"""Launches Triton kernels, each overlapping the end of the one before it.

That is programmatic dependent launch, and it has two rules. Each program calls `wait`, and before
that it writes nothing and reads nothing that the kernel before may write. And it calls `release`
after `wait`, so that no kernel runs ahead by two, unless it alone reads what it is waiting for.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Chip(NamedTuple):
    processors: int
    hopper: bool  # or later: dependent launch, bulk copies, 228 KB of shared memory
    fp8: bool = False  # it has FP8 tensor cores
    blackwell: bool = False


class _Mode:
    compile_only = False


@cache
def chip() -> Chip:
    if not torch.cuda.is_available():
        return Chip(8, False)  # the interpreter
    properties = torch.cuda.get_device_properties()
    fp8 = (properties.major, properties.minor) >= (8, 9)
    return Chip(
        properties.multi_processor_count, properties.major in (9, 10), fp8, properties.major >= 10
    )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    overlap = chip().hopper
    constants |= {"OVERLAP": overlap, "launch_pdl": overlap}
    kernel.run(*arguments, grid=grid, warmup=_Mode.compile_only, **constants)


def compiling() -> bool:
    return _Mode.compile_only


@contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Inside, a launch only queues its kernel's compilation. All have compiled on the way out."""
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
        _Mode.compile_only = True
        try:
            yield
        finally:
            _Mode.compile_only = False


@triton.constexpr_function
def padded(size):
    return 1 << (size - 1).bit_length()


@triton.jit
def wait(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()


@triton.jit
def release(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses, size):
    """Start reading `size` bytes from each address into the L2 cache, in whole pieces of 16."""
    if size >= 16:
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
            "=r,l,r",
            [addresses.to(tl.int64) & -16, size & -16],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def swiglu(gate, up, LIMIT: tl.constexpr):
    if LIMIT is not None:
        # Comparisons keep a NaN, where a minimum would hide it.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return silu(gate) * up


@triton.jit
def relu2(x):
    return x * tl.maximum(x, 0.0)


@triton.jit
def softplus(x):
    # log(1 + y) loses a small y, and slowly decaying heads have nothing else. So it is taken as
    # 2 atanh(y / (2 + y)), whose series is also quicker than the logarithm.
    y = tl.exp(-tl.abs(x))
    z, series = y / (2 + y), 2 / 11
    for term in tl.static_range(5):
        series = series * (z * z) + 2 / (9 - 2 * term)
    return tl.maximum(x, 0.0) + z * series
