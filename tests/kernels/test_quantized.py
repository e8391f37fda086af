"""Products with quantized weights, against the same weights widened in plain torch."""

import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from baton.kernels import reference
from baton.kernels.matrix import FP8, mxfp4, pack, to_fp8
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    FORMATS,
    ON_GPU,
    THOROUGH,
    assert_close,
    exactly,
    normed,
    randn,
    random_matrix,
)

QUANTIZED = [name for name, form in FORMATS.items() if form and name != "mxfp4"]
QUANTIZED += [pytest.param("mxfp4", marks=THOROUGH)]
# (hidden, inner). 576 and 320 are no whole number of runs, and 384 is an odd number of them.
SIZES = [(2560, 9216), (576, 384)] if ON_GPU else [(320, 128)]
ROUNDED_ROWS = 7e-2  # rows in FP8 have three bits of mantissa


def check_products(
    cuda,
    rows,
    hidden,
    inner,
    form,
    allowed=None,
    change=lambda matrix: matrix,
    activations=("swiglu",),
):
    gate_up, down = (
        change(random_matrix(*shape, form)) for shape in ((2 * inner, hidden), (hidden, inner))
    )
    gates, x, y = random_matrix(5, hidden), normed(randn(rows, hidden)), randn(rows, inner, scale=3)
    exact = exactly(x)
    cuda.add_linear(x, y, down, 0.8)
    reference.add_linear(exact, y.float(), down, 0.8)
    assert_close(x.values, exact.values, allowed=allowed)
    ours, exact = cuda.linear(x, [gate_up, gates]), reference.linear(exactly(x), [gate_up, gates])
    assert_close(ours, exact, allowed=allowed)
    assert_close(ours[None, :, -5:], exact[None, :, -5:])
    for activation in activations:
        exact = reference.linear_activated(exactly(x), gate_up, activation)
        assert_close(
            cuda.linear_activated(x, gate_up, activation), exact, allowed=allowed and 2 * allowed
        )


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("rows", [1, 20, 40, 100, 301, 4000] if ON_GPU else [3])
def test_quantized_products_match_the_reference(cuda, rows, sizes, form):
    check_products(cuda, rows, *sizes, form, ROUNDED_ROWS if "fp8" in form and rows > 64 else None)


@pytest.mark.parametrize("form", [pytest.param(form, marks=THOROUGH) for form in FORMATS])
@pytest.mark.parametrize("rows", [1, 32, 100, 4000] if ON_GPU else [3])
def test_relu2_and_turns_of_three_runs_match_the_reference(cuda, rows, form, monkeypatch):
    """At Nemotron 3 Nano's sizes, or at small ones with the tiles of its chip."""
    from baton.kernels.cuda import tiling
    from baton.kernels.cuda.launch import Chip

    if not ON_GPU:
        monkeypatch.setattr(tiling, "chip", lambda: Chip(2, hopper=True))
        monkeypatch.setattr(tiling, "product_tiling", tiling.product_tiling.__wrapped__)
    allowed = ROUNDED_ROWS if "fp8" in form and rows > 64 else None
    check_products(
        cuda, rows, *((2688, 1856) if ON_GPU else (384, 320)), form, allowed, activations=["relu2"]
    )


@pytest.mark.parametrize("form", ["fp8 blocks", "int4"])
def test_a_chip_without_fp8_widens_the_weights_of_a_prefill(cuda, form, monkeypatch):
    module = sys.modules["baton.kernels.cuda.linear"]
    monkeypatch.setattr(module, "takes_fp8_rows", lambda matrix: False)
    monkeypatch.setattr(module, "WIDENING_ROWS", 64)
    check_products(cuda, 65, 320, 128, form)


@pytest.mark.parametrize("form", ["fp8 blocks", "int4"])
@pytest.mark.parametrize("rows", [3, 300] if ON_GPU else [3])
def test_a_matrix_narrower_than_any_tile_may_be_quantized(cuda, rows, form):
    """As DeltaNet's gates are in some repositories."""
    narrow, x = random_matrix(6, 256, form), normed(randn(rows, 256))
    allowed = 2 * ROUNDED_ROWS if "fp8" in form and rows > 64 else None
    exact = reference.linear(exactly(x), [narrow])
    assert_close(cuda.linear(x, [narrow])[None], exact[None], allowed=allowed)


@pytest.mark.parametrize("rows", [2, 300] if ON_GPU else [2])
def test_columns_in_activation_order_take_their_own_inputs(cuda, rows):
    def shuffle(matrix):
        return replace(matrix, order=torch.randperm(matrix.inputs, device=DEVICE))

    check_products(cuda, rows, 256, 128, "int4", change=shuffle)


@pytest.mark.parametrize("form", ["plain", "fp8 rows", "fp8 blocks"])
@pytest.mark.parametrize("depth", [384, 2560] if ON_GPU else [384])
def test_the_kernels_for_many_rows_add_no_error_to_that_of_the_rows(cuda, form, depth):
    """Three blocks along a row are what torch's own block scaling once got wrong."""
    from baton.kernels.cuda import norm, product, wide

    matrix, values = random_matrix(512, depth, form), randn(130, depth)
    x = norm.Rows(values)
    if matrix.bits:
        scales = values.abs().amax(1).float() / 448
        codes = to_fp8(values / scales[:, None])
        x, values = norm.Rows(pack(codes), scales=scales), codes.float() * scales[:, None]
    exact = values.float() @ matrix.widened(torch.float32).T
    for multiply in [product.product] + [wide.wide_product] * (form != "fp8 blocks"):
        both, half = (
            torch.full((130, n), torch.nan, device=DEVICE, dtype=DTYPE) for n in (512, 256)
        )
        multiply(x, matrix, both)
        assert_close(both, exact)
        multiply(x, matrix, half, activation="swiglu")
        assert_close(half, reference.activate(exact, "swiglu"))
        if form == "fp8 rows" or ON_GPU:
            multiply(x, matrix, both, activation="relu2")
            assert_close(both, reference.activate(exact, "relu2"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16] if ON_GPU else [DTYPE], ids=str)
def test_every_mxfp4_code_is_widened_exactly_in_every_piece_of_a_run(cuda, dtype):
    """On a GPU that is assembly, which the interpreter does not run."""
    from baton.kernels.cuda.tiles import widened

    codes = torch.stack([torch.arange(160).roll(row) % 16 for row in range(3)])
    powers = torch.tensor([[-12, -7, 0, 5, 2], [1, 9, -1, -3, -9], [0, 0, 3, -2, 8]])
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    exact = levels[codes % 8] * (1 - codes // 8 * 2) * powers.exp2().repeat_interleave(32, 1)
    matrix = mxfp4(*(each.to(DEVICE, torch.uint8) for each in (codes, powers + 127)))
    for found in widened(matrix, dtype), matrix.widened(dtype):
        assert torch.equal(found.float().cpu(), exact)


@triton.jit
def _round(x, out, rounding: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, rounding(tl.load(x + at)))


def test_rounding_to_fp8_with_integers_is_torchs_at_every_tie_and_past_the_range(cuda):
    from baton.kernels.cuda.widen import round_to_fp8

    every = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (every[1:] + every[:-1]) / 2
    x = torch.cat([every, ties, ties * 1.001, ties * 0.999, torch.tensor([449.0, 470, 1e9])])
    x = torch.nn.functional.pad(torch.cat([x, -x]), (0, 1024 - 2 * len(x))).to(DEVICE)
    out = torch.empty_like(x, dtype=torch.uint8)
    _round[(1,)](x, out, round_to_fp8, 1024)
    assert torch.equal(out, to_fp8(x).view(torch.uint8))
