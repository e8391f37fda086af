"""FlashInfer imports on any chip, and finds out at the call that it has no kernel for it."""

import sys
from types import SimpleNamespace

import torch

from tests.kernels.harness import DEVICE, assert_close, randn


def test_the_scan_falls_back_to_triton_when_flashinfer_raises(monkeypatch, caplog):
    from baton.kernels.cuda import delta_scan

    calls = []

    def chunked(*_, **__):
        calls.append(1)
        raise NotImplementedError("no kernel for this chip")

    module = SimpleNamespace(chunk_gated_delta_rule=chunked)
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", module)
    monkeypatch.setattr(delta_scan._flashinfer, "usable", True)
    q, k, v = randn(3, 1, 1, 128)
    ones, states = torch.ones(1, 1, device=DEVICE), randn(1, 1, 128, 128).float()
    bounds, reads, writes = (torch.tensor(each, device=DEVICE) for each in ([0, 1], [-1], [0]))
    for _ in range(2):
        out = torch.full_like(v, torch.nan)
        delta_scan.scan(q, k, v, ones, ones, states, bounds, reads, writes, out)
        # From an empty state, one token reads back its own value.
        assert_close(out, v.float() * (q.float() * k.float()).sum() / 128**0.5)
    assert len(calls) == len(caplog.records) == 1 and "no kernel for this chip" in caplog.text


def test_a_kernel_that_nvcc_cannot_build_is_tried_once_and_reported(caplog):
    from baton.kernels.cuda import nvcc

    tried = []

    def build(dim):
        tried.append(dim)
        if dim == 256:
            raise RuntimeError("nvcc not found\nand a long trace")
        return dim

    assert [nvcc.built(build, dim) for dim in (256, 128, 256, 128)] == [None, 128, None, 128]
    assert tried == [256, 128]
    assert len(caplog.records) == 1 and caplog.text.endswith("(nvcc not found)\n")
