"""Runs the GPU's host code where there is no GPU: published shapes on the meta device.

Triton's interpreter and the pretended chip each hold for a whole process, so a test that uses this
runs its own file in another one.
"""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from baton.loading.source import resolve
from baton.loading.speculation import SpeculativeConfig, has_head
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from benchmarks.shapes import write_shape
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


def run_apart(module, *arguments):
    """What it printed last."""
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout.rstrip().rpartition("\n")[2]


def pretend_to_have(capability):
    """Triton and Baton ask about the chip, and get no further than compiling."""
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


def write_cut_down(shape, folder):
    """Returns the config."""
    config = write_shape(shape, folder) / "config.json"
    fields = json.loads(config.read_text()) | SHAPES[shape]
    config.write_text(json.dumps(fields))
    return fields


def load_meta(folder, drafts=0, **options):
    """The model and its source. With `drafts=None` it has the default number."""
    options |= {"load_format": "dummy", "language_model_only": True}
    source = resolve(ModelOptions(model=str(folder), **options), weights=False)
    method = "mtp" if has_head(source) else "ngram"
    head = None if drafts == 0 else SpeculativeConfig(method=method, num_speculative_tokens=drafts)
    model = load_model(source, torch.device("meta"), torch.bfloat16, Rank(), speculation=head)
    return model, source
