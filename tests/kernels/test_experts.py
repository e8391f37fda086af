from dataclasses import replace
from functools import lru_cache

import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix, stack
from baton.kernels.mlp import ExpertsSpec, ExpertStack, Routing
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    ON_GPU,
    THOROUGH,
    assert_close,
    normed,
    randn,
    random_matrix,
)

# (hidden, inner, routed, per_token, shared, gated, a shared expert's width if it has its own)
QWEN, GRANITE = (80, 48, 3, 2, 1, True), (32, 16, 3, 2, 2, False)
ODD = (32, 16, 3, 2, 1, True, 24)
CASES = [(QWEN, 1), (QWEN, 17), (GRANITE, 2), (ODD, 2), (ODD, 5)]
if ON_GPU:
    QWEN, GRANITE = (2048, 512, 256, 8, 1, True), (1536, 512, 64, 6, 2, False)
    CASES = [(QWEN, rows) for rows in (1, 4, 32, 200, 5000)] + [(GRANITE, 3), (GRANITE, 700)]
    CASES += [((1024, 256, 16, 4, 1, True, 384), rows) for rows in (2, 40, 700)]


@lru_cache(1)
def make_spec(hidden, inner, routed, per_token, shared, gated, wide=None):
    router = randn(routed + (8 if ON_GPU else 1), hidden, scale=0.1 * hidden**-0.5)

    def plain(first, count, inner):
        gate_up = randn(count, 2 * inner, hidden, scale=hidden**-0.5)
        down = randn(count, hidden, inner, scale=inner**-0.5)
        return ExpertStack(first, Matrix(gate_up), Matrix(down))

    stacks = [plain(0, routed + shared, inner)]
    if wide:
        stacks = [plain(0, routed, inner), plain(routed, shared, wide)]
    return ExpertsSpec(
        routed, per_token, Routing(renormalize=not wide), gated, router[None], stacks
    )


def decisive_rows(spec, rows):
    """Each leans to its experts so far that rounding cannot choose others. Some are popular."""
    popularity = 1 / torch.arange(1, spec.routed + 1, device=DEVICE).expand(rows, -1)
    chosen = popularity.multinomial(spec.per_token)
    leaning = 1 + torch.rand(*chosen.shape, 1, device=DEVICE)
    return (leaning * spec.router[0, chosen]).sum(1).to(DTYPE)


def run(ops, spec, x):
    """The norm's weight is near 1, so that the rows stay decisive."""
    out = normed(x.clone())
    norm = Norm(torch.linspace(0.9, 1.1, x.shape[1], device=DEVICE), 1e-6)
    ops.add_experts(out, Normed(out.values, norm), spec, 0.8)
    return out


@pytest.mark.parametrize(("shape", "rows"), CASES, ids=str)
def test_experts_and_the_norm_after_them_match_the_reference(shape, rows):
    from baton.kernels import cuda

    torch.manual_seed(0)
    spec = make_spec(*shape)
    x = decisive_rows(spec, rows)
    ours, theirs = run(cuda, spec, x), run(reference, spec, x)
    assert_close(ours.values - x, theirs.values - x)
    matrices = [Matrix(randn(64, shape[0]))]
    assert_close(cuda.linear(ours, matrices), reference.linear(ours, matrices))


@pytest.mark.parametrize("rows", [4, 40, 1000] if ON_GPU else [2, 5])
def test_padding_changes_no_bit_of_the_real_rows(rows):
    from baton.kernels import cuda

    spec = make_spec(*QWEN)
    x, real = decisive_rows(spec, rows), rows // 2
    clean = run(cuda, spec, x).values
    x[real:], x[-1] = torch.nan, torch.inf
    assert torch.equal(run(cuda, spec, x).values[:real], clean[:real])


@pytest.mark.parametrize(
    "form", ["fp8 rows", "fp8 blocks", "int4", pytest.param("mxfp4", marks=THOROUGH)]
)
@pytest.mark.parametrize("rows", [1, 32, 200, 2000] if ON_GPU else [2])
def test_quantized_experts_beside_a_plain_shared_one_match_the_reference(form, rows):
    from baton.kernels import cuda

    hidden, inner, routed = (2048, 512, 32) if ON_GPU else (256, 128, 3)
    spec = make_spec(hidden, inner, routed, 2, 1, True, inner)
    shapes = (2 * inner, hidden), (hidden, inner)
    stacks = (stack([random_matrix(*shape, form) for _ in range(routed)]) for shape in shapes)
    spec = replace(spec, stacks=[ExpertStack(0, *stacks), spec.stacks[1]])
    x = decisive_rows(spec, rows)
    ours, theirs = (run(ops, spec, x).values - x for ops in (cuda, reference))
    assert_close(ours, theirs, allowed=7e-2 if "fp8" in form and rows > 256 else None)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize(
    ("rows", "form"),
    [(rows, form) for rows in (1, 32, 2000) for form in ("plain", "fp8 rows", "int4")]
    if ON_GPU
    else [
        (1, "fp8 rows"),
        *(pytest.param(*each, marks=THOROUGH) for each in [(5, "plain"), (2, "int4")]),
    ],
)
def test_ungated_experts_match_the_reference(cuda, rows, form, latent):
    """Nemotron 3's. Nano's widths are an odd number of runs, and no whole one."""
    hidden, inner, routed = (2688, 1856, 8) if ON_GPU else (384, 48, 2)
    width = (1024 if ON_GPU else 40) if latent else hidden
    shapes = (inner, width), (width, inner)
    stacks = (stack([random_matrix(*shape, form) for _ in range(routed + 1)]) for shape in shapes)
    spec = make_spec(hidden, inner, routed, routed // 2, 1, False)
    spec = replace(spec, stacks=[ExpertStack(0, *stacks)], activation="relu2")
    x, inputs = decisive_rows(spec, rows), randn(rows, width + 8)[:, :width]
    even = Normed(x, Norm(torch.ones(hidden, device=DEVICE), 1e-6))
    ours, theirs = (
        ops.mix_experts(even, inputs, spec) if latent else run(ops, spec, x).values - x
        for ops in (cuda, reference)
    )
    assert_close(ours, theirs, allowed=7e-2 if "fp8" in form and rows > 256 else None)
