"""Compiles the Triton kernels for chips that are not here, as a worker's warm-up launches them.

Published shapes run on the meta device, so a new kernel or quantization needs no entry here. It
proves that a kernel compiles, fits in shared memory and lacks the race of `races.py`, and not that
it computes rightly there.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.kernels.races import overwritten_operands
from tests.support.servers import ROOT

# By compute capability: the processors of one such card, and the shared memory of a thread block.
CHIPS = {
    80: (108, 163 << 10),  # A100
    89: (58, 99 << 10),  # L4
    90: (132, 227 << 10),  # H100
    100: (148, 227 << 10),  # B200
    120: (170, 99 << 10),  # RTX 5090
}
# Each cut down to one layer of each kind, or little more.
SHAPES = {
    "qwen3.5-4b": {"num_hidden_layers": 4},
    "qwen3.5-35b-a3b": {"num_hidden_layers": 4},
    "deepseek-v3.2": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "deepseek-v4-flash": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
    },
    "kimi-linear-48b-a3b": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "bamba-9b": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "nemotron-3-nano": {"hybrid_override_pattern": "ME*-", "intermediate_size": 21504},
}
SHAPES["deepseek-v4-flash-fp4"] = SHAPES["deepseek-v4-flash"]
NUMBER_FORMATS = "quantization", "kv_cache_dtype"  # options that change which kernels run


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("capability", CHIPS, ids="sm{}".format)
def test_every_kernel_of_a_warm_up_compiles_and_fits(capability, shape):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "tests.kernels.test_chips", str(capability), shape]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert {kernel["capability"] for kernel in kernels} == {capability}
    assert len({kernel["name"] for kernel in kernels}) > 8
    assert [kernel for kernel in kernels if kernel["shared"] > CHIPS[capability][1]] == []
    assert [kernel for kernel in kernels if kernel["races"]] == []


def pretend_to_have(capability):
    """Triton and Baton ask about the chip, and get no further than compiling."""
    from unittest.mock import patch

    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from baton.kernels.cuda.launch import chip

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    major, minor = divmod(capability, 10)
    card = SimpleNamespace(major=major, minor=minor, multi_processor_count=CHIPS[capability][0])
    with patch.multiple(torch.cuda, is_available=lambda: True, get_device_properties=lambda: card):
        chip()  # which keeps its answer
    torch.cuda.synchronize = lambda: None
    torch._scaled_mm = lambda *_, **__: None  # the meta device lacks it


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
    from baton.loading.source import resolve
    from baton.loading.speculation import SpeculativeConfig, has_head
    from baton.models.load import load_model
    from baton.options import ModelOptions
    from baton.parallel.rank import Rank

    options |= {"load_format": "dummy", "language_model_only": True}
    source = resolve(ModelOptions(model=str(folder), **options), weights=False)
    method = "mtp" if has_head(source) else "ngram"
    drafts = SpeculativeConfig(method=method, num_speculative_tokens=most_drafts)
    model = load_model(source, torch.device("meta"), torch.bfloat16, Rank(), speculation=drafts)
    seats, tokens = GPU_BATCHES[0]
    sizes = Sizes(512, 512, seats, tokens, max_model_len=16384, row_tokens=model.row_tokens)
    sizes = replace(sizes, adapters=8, adapter_rank=16)
    with torch.inference_mode():
        Runner(model, cuda, sizes, None, None).rehearse()


def compiled_kernels(shape):
    import triton

    from baton.kernels.cuda.launch import compiling_in_parallel
    from benchmarks.shapes import write_shape

    kernels = []

    def note(*, metadata, metadata_group, **_):
        options = {name: metadata[name] for name in ("name", "shared", "num_warps", "num_stages")}
        ttgir = Path(metadata_group[f"{metadata['name']}.ttgir"]).read_text()
        races = overwritten_operands(ttgir, metadata["num_stages"])
        kernels.append(options | {"capability": metadata["target"].arch, "races": races})

    triton.knobs.compilation.listener = note
    with tempfile.TemporaryDirectory() as folder, compiling_in_parallel():
        config = write_shape(shape, Path(folder)) / "config.json"
        fields = json.loads(config.read_text()) | SHAPES[shape]
        config.write_text(json.dumps(fields))
        for options in [{}] if "quantization_config" in fields else settings():
            warm_up(folder, **options)
        if shape == "qwen3.5-4b":  # rows of eight tokens take other instructions
            warm_up(folder, most_drafts=7)
    return kernels


if __name__ == "__main__":
    pretend_to_have(int(sys.argv[1]))
    print(json.dumps(compiled_kernels(sys.argv[2])))
