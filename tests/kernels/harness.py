"""Compares the CUDA kernels with the reference.

On a GPU they run in bf16 at real sizes. Elsewhere Triton's interpreter runs small ones in fp32.
"""

import pytest
import torch

from baton.cache.layout import CacheLayout, CacheTensor, union
from baton.cache.memory import Memory
from baton.engine.packer import Packer, measure, shape_for
from baton.engine.pools import Pools
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix
from baton.loading.formats import rounded
from baton.loading.schemes import WHOLE, Format
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import MAX_SEGMENTS, Sampled

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE_NAME = "bfloat16" if ON_GPU else "float32"
DTYPE = getattr(torch, DTYPE_NAME)
SEATS = 40


def randn(*shape, dtype=DTYPE, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


# By name: (bits, rows and columns of a block).
FORMATS = {"fp8 rows": (8, 1, WHOLE), "fp8 blocks": (8, 128, 128), "int4": (4, 1, 128)}
FORMATS |= {"fp8 small blocks": (8, 64, 64), "int4 small groups": (4, 1, 32), "plain": None}


def random_matrix(outputs, inputs, form="plain", scale=None):
    """Its blocks differ in size, so that a scale from the wrong one shows."""
    weights = randn(outputs, inputs, scale=scale or inputs**-0.5)
    if not FORMATS[form]:
        return Matrix(weights)
    rows, columns = (torch.arange(size, device=DEVICE) // 32 for size in weights.shape)
    weights *= 0.4 + (rows[:, None] // 4 * 2 + columns[None, :] // 4) % 5 * 0.3
    shape = outputs, inputs
    whole = rounded("", shape, Format(*FORMATS[form]), lambda *_: weights)
    return whole.cut(*map(range, shape))


def normed(values):
    return Normed(values, Norm(1 + randn(values.shape[1], dtype=torch.float32, scale=0.3), 1e-6))


def assert_close(ours, reference, narrow=False, allowed=None):
    """By the norm of each row's error, so that one wrong row among many shows.

    In a `narrow` state, sums of 16 terms may nearly cancel: bf16 alone moves a row by up to 5%.
    """
    allowed = allowed or ((5e-2 if narrow else 1.5e-2) if ON_GPU else 1e-4)
    ours, reference = (each.float().reshape(len(each), -1) for each in (ours, reference))
    error = (ours - reference).norm(dim=1) / reference.norm(dim=1)
    assert error.max() < allowed, f"row {error.argmax()}: {error.max()}"


class Traffic:
    """Real steps from the real scheduler, over two sets of pools that start full of NaN."""

    def __init__(self, layer, budget, pages=256, slots=64):
        """The pools are for two layers with the layout `layer`."""
        paged = CacheLayout((CacheTensor("unused", DTYPE_NAME, 1, (1,)),))
        layout, _ = union([layer, layer, paged])
        self.scheduler = Scheduler(Memory(layout, pages, slots), SEATS, budget)
        self.ours, self.theirs = (Pools(layout, pages, slots, SEATS, DEVICE) for _ in range(2))
        for pools in (self.ours, self.theirs):
            for pool in (pools.pages, pools.slots, pools.journals):
                pool[1:] = 0xFF
        self._packer = Packer(layout.page_tokens, budget + 2 * SEATS, SEATS, pages, DEVICE)
        self._jobs = 0

    def add(self, prompt, max_tokens, hints=()):
        self._jobs += 1
        job = Job(
            request=str(self._jobs),
            attempt=0,
            tokens=pack(prompt),
            prompt_len=len(prompt),
            sampling=Sampling(max_tokens=max_tokens),
            hints=hints,
        )
        self.scheduler.add(Sequence(job, "router"))

    def steps(self, padded):
        """Each step, with its batch and the number of real tokens. `padded` is as in a graph."""
        while step := self.scheduler.plan():
            for pools in (self.ours, self.theirs):
                for source, target in step.page_copies:
                    pools.pages[target] = pools.pages[source]
            exact = shape = measure(step)
            if padded and exact.chunks:
                shape = shape_for(exact.tokens + 7, SEATS, exact.chunks + 1, MAX_SEGMENTS)
            elif padded:
                shape = shape_for(exact.rows + 1, exact.rows + 1, 0, 0)
            long_chunk = self._packer.pack(step, shape)
            yield step, self._packer.batch(shape, None if padded else long_chunk), exact.tokens
            self.scheduler.confirm(step, [Sampled([0]) for _ in step.rows()])


def padded_input(batch, tokens, width):
    x = randn(batch.shape.tokens, width)
    x[tokens:] = torch.nan
    return x
