"""What the layers allocate in the worst steps, against what sizing leaves free for them."""

import json
import sys
import tempfile
import weakref
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.engine.fit import footprint
from baton.engine.packer import shape_for
from baton.engine.runner import Runner
from baton.engine.sizing import GPU_BATCHES, Sizes, step_bytes
from baton.kernels.batch import LongChunk
from baton.scheduler.step import MAX_SEGMENTS
from tests.kernels.no_gpu import SHAPES, load_meta, pretend_to_have, run_apart, write_cut_down

CONTEXT = 131072


@pytest.mark.thorough
@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_prompt_and_a_flood_of_short_ones_fit_the_memory_kept_for_a_step(shape):
    steps = json.loads(run_apart("tests.kernels.test_step_memory", shape))
    assert steps and [step for step in steps if not 0 < step["peak"] <= step["kept"]] == []


class Allocations(TorchDispatchMode):
    live = peak = 0

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        for storage in storages(result) - storages((arguments, keywords)):
            self.count(storage.nbytes())
            weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def storages(tree):
    return {each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)}


def worst_steps(folder, quantizations):
    from baton.kernels import cuda

    for quantization, (seats, tokens) in product(quantizations, GPU_BATCHES[::2]):
        model, source = load_meta(folder, quantization=quantization)
        needs = footprint(model, source)
        logits = seats * needs.logits  # which the runner holds from its start
        kept = step_bytes(needs, seats, tokens) + needs.widened + needs.scratch - logits
        runner = Runner(model, cuda, Sizes(512, 512, seats, tokens, CONTEXT), None, None)
        for rows, chunks in (seats - 1, 1), (0, seats):
            long = LongChunk(0, 0, tokens, CONTEXT - tokens, 0) if chunks == 1 else None
            with torch.inference_mode(), Allocations() as allocations:
                runner._forward(shape_for(tokens + rows, rows, chunks, MAX_SEGMENTS), long)
            step = {"quantization": quantization, "tokens": tokens, "chunks": chunks}
            yield step | {"peak": allocations.peak, "kept": kept}


if __name__ == "__main__":
    import triton

    pretend_to_have(90)
    triton.knobs.runtime.jit_cache_hook = lambda **_: True  # in place of the compiler
    with tempfile.TemporaryDirectory() as scratch:
        packed = "quantization_config" in write_cut_down(sys.argv[1], Path(scratch))
        print(json.dumps(list(worst_steps(scratch, [None] if packed else [None, "fp8", "int4"]))))
