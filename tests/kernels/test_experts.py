from functools import lru_cache

import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import ExpertsSpec, Residual
from tests.kernels.harness import DEVICE, DTYPE, ON_GPU, assert_close, randn

# (hidden, inner, routed, per_token, shared, gated)
QWEN, GRANITE = (80, 48, 3, 2, 1, True), (32, 16, 3, 2, 2, False)
CASES = [(QWEN, 1), (QWEN, 17), (GRANITE, 2)]
if ON_GPU:
    QWEN, GRANITE = (2048, 512, 256, 8, 1, True), (1536, 512, 64, 6, 2, False)
    CASES = [(QWEN, rows) for rows in (1, 4, 32, 200, 5000)] + [(GRANITE, 3), (GRANITE, 700)]


@lru_cache(1)
def make_spec(hidden, inner, routed, per_token, shared, gated):
    router = randn(routed + (8 if ON_GPU else 1), hidden, scale=0.1 * hidden**-0.5)
    gate_up = randn(routed + shared, 2 * inner, hidden, scale=hidden**-0.5)
    down = randn(routed + shared, hidden, inner, scale=inner**-0.5)
    return ExpertsSpec(routed, per_token, gated, router, gate_up, down, 1e-6)


def decisive_rows(spec, rows):
    """Each leans to its experts so far that rounding cannot choose others. Some are popular."""
    popularity = 1 / torch.arange(1, spec.routed + 1, device=DEVICE).expand(rows, -1)
    chosen = popularity.multinomial(spec.per_token)
    leaning = 1 + torch.rand(*chosen.shape, 1, device=DEVICE)
    return (leaning * spec.router[chosen]).sum(1).to(DTYPE)


def run(ops, spec, x):
    residual = Residual(x.clone())
    ops.add_experts(residual, residual.values, spec)
    return residual


@pytest.mark.parametrize(("shape", "rows"), CASES, ids=str)
def test_experts_and_the_norm_after_them_match_the_reference(shape, rows):
    from baton.kernels import cuda

    torch.manual_seed(0)
    spec = make_spec(*shape)
    x = decisive_rows(spec, rows)
    ours, theirs = run(cuda, spec, x), run(reference, spec, x)
    assert_close(ours.values - x, theirs.values - x)
    weight = randn(64, shape[0])
    assert_close(cuda.norm_linear(ours, weight, 1e-6), reference.norm_linear(ours, weight, 1e-6))


@pytest.mark.parametrize("rows", [4, 40, 1000] if ON_GPU else [2, 5])
def test_padding_changes_no_bit_of_the_real_rows(rows):
    from baton.kernels import cuda

    spec = make_spec(*QWEN)
    x, real = decisive_rows(spec, rows), rows // 2
    clean = run(cuda, spec, x).values
    x[real:], x[-1] = torch.nan, torch.inf
    assert torch.equal(run(cuda, spec, x).values[:real], clean[:real])


@pytest.mark.skipif(ON_GPU, reason="the real sizes above use these tiles")
def test_the_tiles_for_many_rows_match_the_reference(monkeypatch):
    from baton.kernels import cuda

    monkeypatch.setattr(cuda.experts, "MANY_ROWS", 4)
    spec = make_spec(*GRANITE)
    x = decisive_rows(spec, 5)
    assert_close(run(cuda, spec, x).values - x, run(reference, spec, x).values - x)
