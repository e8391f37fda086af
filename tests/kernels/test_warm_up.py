"""A product's tiling depends on its rows, so the warm-up must meet every one that a step can."""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.kernels.no_gpu import load_meta, pretend_to_have, run_apart

BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "shape",
    ["qwen3.5-0.8b", "qwen3.5-4b", "qwen3.5-35b-a3b", "deepseek-v3.2", "deepseek-v4-flash-fp4"],
)
def test_no_step_of_any_size_needs_a_kernel_that_the_warm_up_left_out(shape):
    run_apart("tests.kernels.test_warm_up", shape)


def check(folder, overrides=None, drafts=0, **options):
    import torch
    import triton

    from baton.engine.packer import shape_for
    from baton.engine.runner import Runner
    from baton.engine.sizing import Sizes
    from baton.kernels import cuda

    options |= {"hf_overrides": {"num_hidden_layers": 4} | (overrides or {})}
    model, _ = load_meta(folder, drafts, **options)
    sizes = Sizes(512, 512, 256, 8192, 16384, 1 + drafts, adapters=8, adapter_rank=16)
    runner, met = Runner(model, cuda, sizes, None, None), set()
    # A hook that returns True is called in place of the compiler.
    triton.knobs.runtime.jit_cache_hook = lambda *, repr, key, **_: (
        met.add((repr, str(key))) or True
    )
    with torch.inference_mode():
        runner.rehearse()
        warmed = met.copy()
        # Steps outside the graphs have their exact sizes.
        for tokens in *range(1, 300, 7), *range(300, 2500, 97), *range(2500, 8448, 701):
            for width in {1, 1 + drafts}:
                for shape in runner._variants(
                    shape_for(tokens, min(tokens // 2, 256), 5, 1, width)
                ):
                    runner._forward(shape)
            runner._head(min(tokens, sizes.decode_tokens))
            assert met == warmed, f"{options}, {tokens} tokens: {met - warmed}"


if __name__ == "__main__":
    from benchmarks.shapes import SHAPES, write_shape

    pretend_to_have(90)
    with tempfile.TemporaryDirectory() as scratch:
        write_shape(sys.argv[1], Path(scratch))
        if "quantization_config" in SHAPES[sys.argv[1]]:
            check(scratch, drafts=3)
        else:
            check(scratch)
            check(scratch, BLOCKS)
            check(scratch, drafts=3, quantization="fp8", kv_cache_dtype="fp8")
            check(scratch, quantization="int4")
