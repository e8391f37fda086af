import pytest
import torch


@pytest.fixture
def cuda():
    from baton.kernels import cuda

    torch.manual_seed(0)
    return cuda
