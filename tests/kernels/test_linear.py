import itertools

import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import Residual
from tests.kernels.harness import DEVICE, ON_GPU, assert_close, randn

ROWS = [1, 7, 16, 30, 64, 100, 1100] if ON_GPU else [1, 20, 70]
# (hidden, inner): the second pair is no multiple of any tile.
SIZES = [(2560, 9216), (576, 1552)] if ON_GPU else [(64, 512), (80, 272)]

pytestmark = [pytest.mark.parametrize("rows", ROWS), pytest.mark.parametrize("sizes", SIZES)]


@pytest.fixture
def cuda():
    from baton.kernels import cuda

    torch.manual_seed(0)
    return cuda


def test_normed_products_match_the_reference(cuda, rows, sizes):
    hidden, inner = sizes
    weight = randn(2 * inner, hidden, scale=hidden**-0.5)
    fresh, added = Residual(randn(rows, hidden, scale=3)), Residual(randn(rows, hidden))
    cuda.add_linear(added, randn(rows, 32), randn(hidden, 32))
    for residual, name in itertools.product((fresh, added), ("norm_linear", "norm_swiglu")):
        exact = getattr(reference, name)(Residual(residual.values.float()), weight.float(), 1e-6)
        assert_close(getattr(cuda, name)(residual, weight, 1e-6), exact)


def test_added_products_match_the_reference_and_repeat_exactly(cuda, rows, sizes):
    hidden, inner = sizes
    start, x, weight = randn(rows, hidden), randn(rows, inner), randn(hidden, inner, scale=0.05)
    exact, first, second = (Residual(each.clone()) for each in (start.float(), start, start))
    reference.add_linear(exact, x.float(), weight.float())
    cuda.add_linear(first, x, weight)
    cuda.add_linear(second, x, weight)
    assert_close(first.values, exact.values)
    assert torch.equal(first.values, second.values)


def test_the_wide_swiglu_kernel_matches_the_reference(cuda, rows, sizes):
    hidden, inner = sizes
    x, weight = randn(3 * rows, hidden), randn(2 * inner, hidden, scale=hidden**-0.5)
    out = torch.full_like(randn(3 * rows, inner), torch.nan)
    cuda.wide_swiglu.wide_swiglu(x, weight, out)
    gate, up = (x.float() @ weight.float().T).chunk(2, dim=1)
    assert_close(out, torch.nn.functional.silu(gate) * up)


def test_logits_match_the_reference(cuda, rows, sizes):
    if rows > 64 and not ON_GPU:
        pytest.skip("torch has out_dtype on a GPU only")
    hidden, vocab = sizes
    x, weight, norm = (
        randn(2 * rows, hidden),
        randn(vocab, hidden),
        randn(hidden, dtype=torch.float32),
    )
    wanted = torch.randperm(2 * rows, device=DEVICE)[:rows].int()
    ours, exact = torch.full((2, rows, vocab), torch.nan, device=DEVICE)
    cuda.logits(x, wanted, norm, weight, 1e-6, ours)
    reference.logits(x.float(), wanted, norm, weight.float(), 1e-6, exact)
    assert_close(ours, exact)
