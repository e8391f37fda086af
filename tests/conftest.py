"""Fixtures for every test. It imports only what a GPU host without the `dev` extra has."""

import gc
import os
import sys
from pathlib import Path

import pytest

from tests.support import forking, interpreter

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Where FLA is installed, `transformers` would run its Triton kernels and not the plain reference.
sys.modules["fla"] = None
# OpenMP's threads spin while they wait, which is ruinous when many processes share few cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # it has to be set before anything imports Triton
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are too small to gain from more
    # Only without a GPU: CUDA does not survive a fork, and any library's import may start it.
    if sys.platform == "linux":
        forking.install()

pytest_plugins = [
    "tests.support.checkpoints",
    "tests.support.deepseek_v4",
    "tests.support.draft_heads",
    "tests.support.kimi",
    "tests.support.quantized",
    "tests.support.servers",
    "tests.support.sparse_checkpoints",
]
pytest.register_assert_rewrite("tests.support.reference")

GPU_TESTS = Path(__file__).parent / "gpu"
CHAOS_TESTS = Path(__file__).parent / "chaos"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The libraries make a million objects, which every full garbage collection would walk.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    if module := sys.modules.get("triton.runtime.interpreter"):
        interpreter.speed_up(module)


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook
def pytest_collection_modifyitems(items):
    for item in items:  # tests that share servers run in one process
        group = CHAOS_TESTS if item.path.is_relative_to(CHAOS_TESTS) else item.path
        item.add_marker(pytest.mark.xdist_group(str(group.relative_to(Path(__file__).parent))))
    on_gpu = [item for item in items if item.path.is_relative_to(GPU_TESTS)]
    if not on_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
