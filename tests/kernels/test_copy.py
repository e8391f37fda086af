import pytest
import torch

from tests.kernels.harness import DEVICE


@pytest.mark.parametrize("shape", [(1,), (3, 0), (5, 411)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_a_copy_has_every_word_and_leaves_its_neighbours(shape, dtype):
    from baton.kernels.cuda.copy import copy_words

    source = torch.randint(1, 1 << 20, shape, device=DEVICE).to(dtype)
    room = torch.zeros((3, *shape), dtype=dtype, device=DEVICE)
    copy_words(room[1], source)
    assert torch.equal(room[1], source) and not room[::2].any()


@pytest.mark.parametrize("size", [0, 1])
def test_strides_that_mean_nothing_do_not_matter(size):
    """As NumPy gives an empty array."""
    from baton.kernels.cuda.copy import copy_words

    source, target = torch.tensor(7, device=DEVICE).expand(size), torch.zeros(size, device=DEVICE)
    copy_words(target := target.long(), source)
    assert target.tolist() == [7] * size
