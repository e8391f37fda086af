"""Compiles the Triton kernels for chips that are not here, as a worker's warm-up launches them.

Published shapes run on the meta device, so a new kernel or quantization needs no entry here. It
proves that a kernel compiles, fits in shared memory and lacks the race of `races.py`, and not that
it computes rightly there.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.kernels.no_gpu import (
    CHIPS,
    SHAPES,
    load_meta,
    pretend_to_have,
    run_apart,
    write_cut_down,
)
from tests.kernels.races import overwritten_operands

NUMBER_FORMATS = "quantization", "kv_cache_dtype"  # options that change which kernels run


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("capability", CHIPS, ids="sm{}".format)
def test_every_kernel_of_a_warm_up_compiles_and_fits(capability, shape):
    kernels = json.loads(run_apart("tests.kernels.test_chips", capability, shape))
    assert {kernel["capability"] for kernel in kernels} == {capability}
    assert len({kernel["name"] for kernel in kernels}) > 8
    assert [kernel for kernel in kernels if kernel["shared"] > CHIPS[capability][1]] == []
    assert [kernel for kernel in kernels if kernel["races"]] == []


def settings():
    """The defaults, and then each value of each option in NUMBER_FORMATS."""
    from msgspec import json as schemas

    from baton.options import ModelOptions

    fields = schemas.schema(ModelOptions)["$defs"]["ModelOptions"]["properties"]
    yield {}
    for name in fields.keys() & NUMBER_FORMATS:
        for kind in fields[name].get("anyOf", [fields[name]]):
            yield from ({name: value} for value in kind.get("enum", ()))


def warm_up(folder, most_drafts=None, **options):
    import torch

    from baton.engine.runner import Runner
    from baton.engine.sizing import GPU_BATCHES, Sizes
    from baton.kernels import cuda

    model, _ = load_meta(folder, most_drafts, **options)
    seats, tokens = GPU_BATCHES[0]
    sizes = Sizes(512, 512, seats, tokens, max_model_len=16384, row_tokens=model.row_tokens)
    sizes = replace(sizes, adapters=8, adapter_rank=16)
    with torch.inference_mode():
        Runner(model, cuda, sizes, None, None).rehearse()


def compiled_kernels(shape):
    import triton

    from baton.kernels.cuda.launch import compiling_in_parallel

    kernels = []

    def note(*, metadata, metadata_group, **_):
        options = {name: metadata[name] for name in ("name", "shared", "num_warps", "num_stages")}
        ttgir = Path(metadata_group[f"{metadata['name']}.ttgir"]).read_text()
        races = overwritten_operands(ttgir, metadata["num_stages"])
        kernels.append(options | {"capability": metadata["target"].arch, "races": races})

    triton.knobs.compilation.listener = note
    with tempfile.TemporaryDirectory() as folder, compiling_in_parallel():
        fields = write_cut_down(shape, Path(folder))
        for options in [{}] if "quantization_config" in fields else settings():
            warm_up(folder, **options)
        if shape == "qwen3.5-4b":  # rows of eight tokens take other instructions
            warm_up(folder, most_drafts=7)
    return kernels


if __name__ == "__main__":
    pretend_to_have(int(sys.argv[1]))
    print(json.dumps(compiled_kernels(sys.argv[2])))
