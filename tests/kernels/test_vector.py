"""Products of one row, which only Hopper takes apart from the others."""

from dataclasses import replace

import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import stack
from baton.kernels.mlp import ExpertStack
from tests.kernels.harness import (
    DEVICE,
    ON_GPU,
    assert_close,
    exactly,
    normed,
    randn,
    random_matrix,
)
from tests.kernels.test_experts import decisive_rows, make_spec, run
from tests.kernels.test_quantized import check_products

FORMS = ["plain", "fp8 rows", "fp8 blocks", "int4", "mxfp4"]


@pytest.fixture(autouse=True)
def launched(cuda, monkeypatch):
    from baton.kernels.cuda import vector
    from baton.kernels.cuda.launch import Chip, launch

    if ON_GPU and not vector.chip().hopper:
        pytest.skip("only Hopper has these kernels")
    kernels = []
    monkeypatch.setattr(vector, "chip", lambda: Chip(8, hopper=True))
    monkeypatch.setattr(
        vector, "launch", lambda kernel, *a, **k: kernels.append(kernel) or launch(kernel, *a, **k)
    )
    yield
    assert kernels


@pytest.mark.parametrize("form", FORMS)
def test_products_match_the_reference(cuda, form):
    """No size is a whole number of turns, and the inner one is no whole number of runs."""
    sizes = (2688, 1856) if ON_GPU else (576, 32)
    check_products(cuda, 1, *sizes, form, activations=["swiglu", "relu2"])


@pytest.mark.parametrize("size", [1e-15, 1.99, 1e15])
def test_fp8_takes_inputs_of_any_size_by_the_largest_weights(cuda, size):
    """On a GPU, their products are first summed in float16."""
    matrix = random_matrix(8, 256, "fp8 rows")
    matrix.values.view(torch.uint8).fill_(0x7E)  # 448
    ours, x = normed(randn(1, 8, scale=0)), randn(1, 256).fill_(size)
    reference.add_linear(exact := exactly(ours), x.float(), matrix, 1 / size)
    cuda.add_linear(ours, x, matrix, 1 / size)
    assert_close(ours.values, exact.values)


def test_sums_in_float16_lose_less_than_rounding_the_result_to_bf16(cuda):
    from baton.kernels.cuda.vector import vector_product

    matrix, x = random_matrix(256 if ON_GPU else 16, 2048, "fp8 blocks"), randn(1, 2048)
    x[0, ::100] *= 50
    ours, exact = randn(2, 1, matrix.outputs, dtype=torch.float32, scale=0)
    vector_product(x, None, matrix, ours)
    reference.add_linear(normed(exact), x.float(), matrix, 1.0)
    assert_close(ours, exact, allowed=1e-3)


def test_one_rows_logits_stay_in_float32(cuda):
    x, matrix = normed(randn(3, 256)), random_matrix(24, 256)
    wanted = torch.tensor([2], dtype=torch.int32, device=DEVICE)
    ours, exact = randn(2, 1, 24, dtype=torch.float32)
    cuda.logits(x, wanted, matrix, ours)
    reference.logits(exactly(x), wanted, matrix, exact)
    assert_close(ours, exact)
    assert not torch.equal(ours, ours.bfloat16().float())


def test_columns_in_activation_order_take_their_own_inputs(cuda):
    def shuffle(matrix):
        return replace(matrix, order=torch.randperm(matrix.inputs, device=DEVICE))

    gate_up, x = shuffle(random_matrix(32, 256, "int4")), normed(randn(1, 256))
    assert_close(cuda.linear(x, [gate_up]), reference.linear(exactly(x), [gate_up]))


def test_a_norm_begun_before_a_second_sum_is_not_used_after_it(cuda):
    x, last = normed(randn(1, 128)), random_matrix(16, 128, "int4 small groups")
    for form in "int4 small groups", "plain":  # the first is left to the tiles
        cuda.add_linear(x, randn(1, 128), random_matrix(128, 128, form), 1.0)
    assert_close(cuda.linear(x, [last]), reference.linear(exactly(x), [last]))


@pytest.mark.parametrize("form", ["plain", "fp8 blocks"])
def test_each_group_reads_its_own_inputs(cuda, form):
    outputs, depth = (1024, 4096) if ON_GPU else (24, 256)
    matrix, x = random_matrix(3 * outputs, depth, form), randn(1, 3 * depth)
    assert_close(cuda.linear_by_group(x, matrix), reference.linear_by_group(x.float(), matrix))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_experts_match_the_reference(cuda, form, activation):
    """With two shared ones. Those with ReLU² are also latent."""
    hidden, inner, routed = (2688, 1856, 8) if ON_GPU else (64, 40, 4)
    shapes = (inner * (1 + (activation == "swiglu")), hidden), (hidden, inner)
    stacks = (stack([random_matrix(*shape, form) for _ in range(routed + 2)]) for shape in shapes)
    spec = make_spec(hidden, inner, routed, routed // 2, 2, True)
    spec = replace(spec, stacks=[ExpertStack(0, *stacks)], activation=activation)
    x, inputs = decisive_rows(spec, 1), randn(1, hidden)
    even = Normed(x, Norm(torch.ones(hidden, device=DEVICE), 1e-6))
    ours, theirs = (
        ops.mix_experts(even, inputs, spec)
        if activation == "relu2"
        else run(ops, spec, x).values - x
        for ops in (cuda, reference)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("rows", [1, 3])
def test_shared_experts_in_another_format_are_added_too(cuda, rows):
    hidden, inner, routed = (4096, 2048, 8) if ON_GPU else (32, 16, 4)
    shapes = (2 * inner, hidden), (hidden, inner)
    spec = make_spec(hidden, inner, routed, routed // 2, 2, True, inner // 2)
    stacks = (stack([random_matrix(*shape, "mxfp4") for _ in range(routed)]) for shape in shapes)
    spec = replace(spec, stacks=[ExpertStack(0, *stacks), spec.stacks[1]], limit=0.5)
    x = decisive_rows(spec, rows)
    assert_close(*(run(ops, spec, x).values - x for ops in (cuda, reference)))
