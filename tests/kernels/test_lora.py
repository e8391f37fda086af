from dataclasses import replace

import pytest
import torch

from baton.kernels import reference
from baton.kernels.lora import RANK_BLOCK, Lora, LoraStack
from baton.kernels.matrix import Matrix
from tests.kernels.harness import (
    DEVICE,
    ON_GPU,
    THOROUGH,
    assert_close,
    exactly,
    normed,
    randn,
    random_matrix,
)

HIDDEN, INNER = (2560, 9216) if ON_GPU else (80, 592)
BLOCKS = [0, 1, 2, 0, 1, 1, 1, 1, 1, 2, 1]  # more places than are multiplied at once
# As (rows, format). Few rows are shrunk by the product, and the others by a kernel of their own.
CASES = [(12, "plain"), (65, "plain")]
MORE = [(1, "plain"), (3, "int4"), (64, "plain"), (300, "plain"), (32, "fp8 rows"), (20, "int4")]
MORE += [(1100, form) for form in ("plain", "fp8 rows", "fp8 blocks", "int4") if ON_GPU]
CASES += [pytest.param(*case, marks=[] if ON_GPU else pytest.mark.thorough) for case in MORE]


def random_lora(rows, inputs, runs):
    """`runs` are (module, outputs). The first rows mix all adapters, and the rest share one."""
    module = torch.cat([torch.full((size,), each) for each, size in runs]).int().to(DEVICE)
    places, modules, most = len(BLOCKS) - 1, int(module.max()) + 1, max(BLOCKS)
    shapes = (modules, most * RANK_BLOCK, inputs), (most, len(module), RANK_BLOCK)
    sizes = [torch.Size(shape).numel() for shape in shapes]
    flat = randn(places, sum(sizes)).split(sizes, dim=1)
    a, b = (part.view(places, *shape) for part, shape in zip(flat, shapes, strict=True))
    a *= inputs**-0.5
    b *= RANK_BLOCK**-0.5
    for place, blocks in enumerate(BLOCKS[1:]):
        a[place, :, blocks * RANK_BLOCK :] = b[place, blocks:] = 0
    place = (torch.arange(rows, device=DEVICE) * 7 + 2) % len(BLOCKS)
    place[40:] = 4
    place[200:] = 0
    blocks = torch.tensor(BLOCKS, dtype=torch.int32, device=DEVICE)
    return Lora(LoraStack(a, b, module, blocks), place.int())


def tolerance(rows, form):
    return 6e-2 if ON_GPU and rows > 64 and "fp8" in form else None  # the rows are rounded too


def after_a_product(cuda, rows):
    """With few rows, its norm has been begun."""
    x = normed(randn(rows, HIDDEN, scale=3))
    cuda.add_linear(x, randn(rows, 32), Matrix(randn(HIDDEN, 32)), 1.0)
    return x


@pytest.mark.parametrize(("rows", "form"), CASES)
def test_each_row_of_fused_projections_gets_its_own_adapter(cuda, rows, form):
    wide = 4096 if ON_GPU else 48
    matrices = [random_matrix(2 * wide + 32, HIDDEN, form), random_matrix(6, HIDDEN)]
    lora = random_lora(rows, HIDDEN, [(0, wide), (1, 32), (0, wide), (2, 6)])
    x = after_a_product(cuda, rows)
    ours, exact = cuda.linear(x, matrices, lora), reference.linear(exactly(x), matrices, lora)
    assert_close(ours, exact, allowed=tolerance(rows, form))
    assert_close(ours[None, :, -6:], exact[None, :, -6:])


@pytest.mark.parametrize("rows", [3, pytest.param(130, marks=THOROUGH)])
def test_each_low_rank_half_takes_its_own_columns_and_adapters(cuda, rows):
    depth, outputs = (128, 4096) if ON_GPU else (16, 80)
    x = randn(rows, 2 * depth + 48)[:, 16:-32]
    matrices = randn(2, outputs, depth, scale=depth**-0.5)
    loras = None, random_lora(rows, depth, [(0, outputs)])
    ours = cuda.linear_each(x, matrices, loras)
    exact = reference.linear_each(x.float(), matrices.float(), loras)
    assert_close(ours.flatten(0, 1), exact.flatten(0, 1))


@pytest.mark.parametrize(("rows", "form"), CASES)
@pytest.mark.parametrize("activation", ["swiglu", pytest.param("relu2", marks=THOROUGH)])
def test_adapters_enter_before_the_activation(cuda, rows, form, activation):
    inner = INNER if ON_GPU else 72
    matrix, x = random_matrix(2 * inner, HIDDEN, form), normed(randn(rows, HIDDEN))
    lora = random_lora(
        rows, HIDDEN, [(0, inner), (int(rows != 65), inner)]
    )  # or one module for both
    exact = reference.linear_activated(exactly(x), matrix, activation, lora)
    assert_close(
        cuda.linear_activated(x, matrix, activation, lora), exact, allowed=tolerance(rows, form)
    )


@pytest.mark.parametrize(("rows", "form"), CASES)
def test_adapters_enter_the_residual_and_the_next_norm(cuda, rows, form):
    x, matrix = randn(rows, INNER), random_matrix(HIDDEN, INNER, form)
    lora, out = random_lora(rows, INNER, [(0, HIDDEN)]), normed(randn(rows, HIDDEN))
    exact, following = exactly(out), [random_matrix(64, HIDDEN)]
    reference.add_linear(exact, x.float(), matrix, 0.8, lora)
    cuda.add_linear(out, x, matrix, 0.8, lora)
    allowed = tolerance(rows, form)
    assert_close(out.values, exact.values, allowed=allowed)
    assert_close(cuda.linear(out, following), reference.linear(exact, following), allowed=allowed)


def test_adapters_read_their_inputs_in_order_beside_shuffled_weights(cuda):
    order = torch.randperm(HIDDEN, device=DEVICE)
    matrices = [replace(random_matrix(64, HIDDEN, "int4"), order=order)]
    x, lora = after_a_product(cuda, 5), random_lora(5, HIDDEN, [(0, 64)])
    assert_close(cuda.linear(x, matrices, lora), reference.linear(exactly(x), matrices, lora))


def test_a_row_of_nan_spoils_no_other_row_of_its_adapter(cuda):
    x, matrices = normed(randn(12, HIDDEN)), [random_matrix(64, HIDDEN)]
    lora = random_lora(12, HIDDEN, [(0, 64)])
    assert lora.place[0] == lora.place[11]
    x.values[11] = torch.nan
    ours = cuda.linear(x, matrices, lora)
    assert_close(ours[:11], reference.linear(exactly(x), matrices, lora)[:11])
