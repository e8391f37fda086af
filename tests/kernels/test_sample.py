import importlib
import itertools

import pytest
import torch

from baton.kernels.batch import SampleBatch
from baton.kernels.interface import NOT_FINITE
from tests.kernels.harness import DEVICE, ON_GPU, randn

VOCAB = 248320 if ON_GPU else 5000


def draw(kernels, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0):
    rows = len(logits)

    def column(value, dtype):
        return torch.tensor(value, dtype=dtype, device=DEVICE).expand(rows).contiguous()

    keys = torch.randint(-(2**31), 2**31, (2, rows), generator=torch.Generator().manual_seed(seed))
    batch = SampleBatch(
        *(column(value, torch.float32) for value in (temperature, top_p, min_p)),
        column(top_k, torch.int32),
        *(key.int().to(DEVICE) for key in keys),
        torch.arange(rows, 0, -1, dtype=torch.int32, device=DEVICE),
        greedy=temperature == 0,
    )
    newest, out = (torch.full((n,), -9, dtype=torch.int32, device=DEVICE) for n in (rows + 1, rows))
    importlib.import_module(f"baton.kernels.{kernels}").sample(logits, batch, newest, out)
    assert torch.equal(newest[1:].flip(0), out.clamp(min=0))
    return out.tolist()


@pytest.mark.parametrize("spread", [0.3, 4.0])
def test_the_cuda_sampler_draws_the_tokens_that_the_reference_draws(spread):
    torch.manual_seed(0)
    settings = [(0.0, 0, 1.0, 0.0), (1.0, 1, 1.0, 0.0), (1.0, 0, 1e-6, 0.0), (1.0, 4999, 0.5, 0.0)]
    settings += itertools.product([0.7], [0, 20, 70], [1.0, 0.9, 0.02], [0.0, 0.3])
    columns = [list(column) * (5 if ON_GPU else 1) for column in zip(*settings, strict=True)]
    logits = randn(len(columns[0]), VOCAB, dtype=torch.float32, scale=spread)
    assert draw("cuda", logits, *columns) == draw("reference", logits, *columns)


@pytest.mark.parametrize("kernels", ["reference", "cuda"])
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_masked_and_broken_rows_give_a_valid_token_or_say_so(kernels, temperature):
    logits = randn(5, VOCAB, dtype=torch.float32)
    logits[0, :-1] = -torch.inf
    logits[1] = -torch.inf
    logits[2, 4500] = torch.nan
    logits[3, 7] = torch.inf
    logits[4, 4321] = 1e4
    tokens = draw(kernels, logits, temperature, top_k=20, top_p=0.9)
    assert tokens == [VOCAB - 1, NOT_FINITE, NOT_FINITE, NOT_FINITE, 4321]


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ({}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ({"top_k": 2}, [0.4, 0.3, 0, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0.3, 0.15, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.4, 0.3, 0, 0, 0]),
        ({"min_p": 0.2}, [0.4, 0.3, 0.15, 0.1, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_probabilities_say(filters, weights):
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05], device=DEVICE).log().repeat(10000, 1)
    seen = torch.tensor(draw("reference", logits, **filters)).bincount(minlength=5) / len(logits)
    wanted = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(seen, wanted, atol=0.02, rtol=0)  # four standard deviations
    assert torch.equal(seen == 0, wanted == 0)
