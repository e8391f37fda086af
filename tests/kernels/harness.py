"""Compares the CUDA kernels with the reference.

On a GPU they run in bf16 at real sizes. Elsewhere Triton's interpreter runs small ones in fp32.
"""

import random

import pytest
import torch

from baton.cache.layout import CacheLayout, CacheTensor, union
from baton.cache.memory import Memory
from baton.engine.packer import Packer, measure, shape_for
from baton.engine.pools import Pools
from baton.kernels import reference
from baton.kernels.batch import Progress
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix
from baton.kernels.recurrent import RecurrentMemory
from baton.loading.formats import rounded
from baton.loading.schemes import MXFP4, WHOLE, Format
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.drafting import Drafting
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import MAX_SEGMENTS, Drafts, Sampled

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
DTYPE_NAME = "bfloat16" if ON_GPU else "float32"
DTYPE = getattr(torch, DTYPE_NAME)
SEATS = 40
# (padded as in a graph, the most tokens in a decode row)
THOROUGH = () if ON_GPU else pytest.mark.thorough
ROWS = [
    (True, 4),
    *(pytest.param(*each, marks=THOROUGH) for each in [(0, 1), (1, 1), (0, 3), (1, 16)]),
]


def randn(*shape, dtype=DTYPE, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def exactly(x):
    return Normed(x.values.to(torch.float32, copy=True), x.norm)


# By name: (bits, rows and columns of a block).
FORMATS = {"fp8 rows": (8, 1, WHOLE), "fp8 blocks": (8, 128, 128), "int4": (4, 1, 128)}
FORMATS |= {"fp8 small blocks": (8, 64, 64), "int4 small groups": (4, 1, 32), "plain": None}
FORMATS["mxfp4"] = MXFP4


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


class Ragged:
    """Rows of any length up to the most."""

    def __init__(self):
        self.random = random.Random(0)

    def offer(self, sequence, position, most):
        length = self.random.choice([most, most, self.random.randint(0, most)])
        return Drafts(length, tuple(range(5, 5 + length)))


class Traffic:
    """Real steps from the real scheduler, over two sets of pools that start full of NaN.

    As on a GPU, each is planned before the drafts of the one ahead are accepted or rejected.
    """

    def __init__(self, layer, budget, pages=256, slots=64, width=1):
        """The pools are for two layers with the layout `layer`."""
        paged = CacheLayout((CacheTensor("unused", DTYPE_NAME, 1, (1,)),))
        layout, _ = union([layer, layer, paged])
        self._width, self._random = width, random.Random(0)
        drafting = Drafting(Ragged(), width - 1, SEATS * width) if width > 1 else None
        self.scheduler = Scheduler(Memory(layout, pages, slots), SEATS, budget, drafting)
        self.progress = Progress(*torch.zeros((2, SEATS + 4), dtype=torch.int32, device=DEVICE))
        self.ours, self.theirs = (Pools(layout, pages, slots, SEATS, DEVICE) for _ in range(2))
        for pools in (self.ours, self.theirs):
            for pool in (pools.pages, pools.slots, pools.journals):
                pool[1:] = 0xFF
        tokens = budget + 2 * SEATS * width
        self.packer = Packer(layout.page_tokens, tokens, SEATS, pages, DEVICE, width=width)
        self._jobs = 0

    def add(self, prompt, max_tokens, hints=(), **sampling):
        self._jobs += 1
        job = Job(
            request=str(self._jobs),
            attempt=0,
            tokens=pack(prompt),
            prompt_len=len(prompt),
            sampling=Sampling(max_tokens=max_tokens, **sampling),
            hints=hints,
        )
        self.scheduler.add(Sequence(job, "router"))

    def steps(self, padded):
        """Each step, with its batch and the number of real tokens. `padded` is as in a graph."""
        ahead = None
        while (step := self.scheduler.plan()) or ahead:
            if step:
                batch, tokens = self._pack(step, padded)
                yield step, batch, tokens
            if ahead:
                self.scheduler.confirm(*ahead)
            ahead = step and (step, self._sample(step))

    def journals(self, step):
        rejected = self.progress.rejected.tolist()
        due = [(seat, slot, n - rejected[seat * unsure]) for seat, slot, n, unsure in step.settles]
        return torch.tensor(due, dtype=torch.int32, device=DEVICE)

    def _pack(self, step, padded):
        for pools in (self.ours, self.theirs):
            for source, target in step.page_copies:
                pools.pages[target] = pools.pages[source]
        exact = shape = measure(step, self._width)
        if padded and exact.chunks:
            shape = shape_for(exact.tokens + 7, SEATS, exact.chunks + 1, MAX_SEGMENTS, self._width)
        elif padded:
            shape = shape_for(exact.tokens + 1, exact.rows + 1, 0, 0, exact.width)
        long_chunk = self.packer.pack(step, shape)
        batch = self.packer.batch(shape, None if padded else long_chunk)
        reference.place_rows(batch, self.progress, self.ours.layout.page_tokens, 0)
        return batch, exact.tokens

    def _sample(self, step):
        results = []
        for decode in step.decodes:
            rejected = self._random.randint(0, decode.drafts.length)
            self.progress.rejected[decode.sequence.seat] = rejected
            results.append(Sampled([0] * (1 + decode.drafts.length - rejected)))
        return results + [Sampled([0]) for _ in step.chunks]


def recurrent_memory(pools, layer):
    views = (view for name, view in pools.views.items() if name != "unused")
    return RecurrentMemory(*(view[:, layer] for view in views))


def settle(traffic, step, sides):
    for ops, pools in sides if step.settles else ():
        memory, journals = recurrent_memory(pools, slice(None)), traffic.journals(step)
        ops.settle_state(memory, journals)
        ops.settle_window(memory.window, memory.ring, journals)


def padded_input(batch, tokens, width):
    x = randn(batch.shape.tokens, width)
    x[tokens:] = torch.nan
    return x
