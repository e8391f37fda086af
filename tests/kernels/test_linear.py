import pytest
import torch

from baton.kernels import reference
from baton.kernels.matrix import Matrix
from tests.kernels.harness import DEVICE, ON_GPU, assert_close, exactly, normed, randn

ROWS = [1, 7, 16, 30, 64, 100, 1100] if ON_GPU else [1, 20, 70]
# (hidden, inner): the second pair is no multiple of any tile.
SIZES = [(2560, 9216), (576, 1552)] if ON_GPU else [(64, 512), (80, 272)]

pytestmark = [pytest.mark.parametrize("rows", ROWS), pytest.mark.parametrize("sizes", SIZES)]


def test_normed_products_match_the_reference(cuda, rows, sizes):
    hidden, inner = sizes
    matrix, narrow = (Matrix(randn(n, hidden, scale=hidden**-0.5)) for n in (2 * inner, 3))
    fresh, added = normed(randn(rows, hidden, scale=3)), normed(randn(rows, hidden))
    cuda.add_linear(added, randn(rows, 32), Matrix(randn(hidden, 32)), 1.0)
    for x in fresh, added:
        both, exact = (
            cuda.linear(x, [matrix, narrow]),
            reference.linear(exactly(x), [matrix, narrow]),
        )
        assert_close(both, exact)
        assert_close(both[None, :, -3:], exact[None, :, -3:])
        assert both.stride(0) % 8 == 0
        for activation in "swiglu", "relu2":
            exact = reference.linear_activated(exactly(x), matrix, activation)
            assert_close(cuda.linear_activated(x, matrix, activation), exact)


def test_added_products_match_the_reference_and_repeat_exactly(cuda, rows, sizes):
    hidden, inner = sizes
    x, matrix = randn(rows, inner), Matrix(randn(hidden, inner, scale=0.05))
    first = normed(randn(rows, hidden))
    exact, second = exactly(first), normed(first.values.clone())
    reference.add_linear(exact, x.float(), matrix, 0.8)
    cuda.add_linear(first, x, matrix, 0.8)
    cuda.add_linear(second, x, matrix, 0.8)
    assert_close(first.values, exact.values)
    assert torch.equal(first.values, second.values)


def test_logits_match_the_reference(cuda, rows, sizes):
    if rows > 64 and not ON_GPU:
        pytest.skip("torch has out_dtype on a GPU only")
    hidden, vocab = sizes
    x, matrix = normed(randn(2 * rows, hidden)), Matrix(randn(vocab, hidden))
    wanted = torch.randperm(2 * rows, device=DEVICE)[:rows].int()
    ours, exact = torch.full((2, rows, vocab), torch.nan, device=DEVICE)
    cuda.logits(x, wanted, matrix, ours)
    reference.logits(exactly(x), wanted, matrix, exact)
    assert_close(ours, exact)
