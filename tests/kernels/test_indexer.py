import pytest
import torch

from baton.kernels import reference
from baton.kernels.latent import IndexSpec
from tests.kernels.harness import DEVICE, ON_GPU, THOROUGH, Traffic, padded_input, randn
from tests.kernels.test_latent import paged, rotation

MOST = 2048 if ON_GPU else 12
LENGTHS = (1, 2047, 9020, 4100) if ON_GPU else (1, 11, 83)


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """So that short prompts need a shortlist, and their scores several turns."""
    from baton.kernels.cuda import best, indexer

    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 1 << 22 if ON_GPU else 1000)
    monkeypatch.setattr(best, "LEAST_WIDTH", 1)


def steps(layout, padded, width):
    traffic = Traffic(layout, budget=3000 if ON_GPU else 90, pages=512, width=width)
    for number, length in enumerate(LENGTHS):
        traffic.add([number] * length, 2 + width)
    for _, batch, tokens in traffic.steps(padded):
        yield batch, tokens, traffic.ours.views["keys"][:, 1], traffic.theirs.views["keys"][:, 1]


def lists(chosen, tokens):
    assert not chosen.counts[tokens:].any()
    wanted = torch.arange(MOST, device=DEVICE) < chosen.counts[:, None]
    return chosen.entries.masked_fill(~wanted, -1)[:tokens]


@pytest.mark.parametrize(
    ("padded", "fp8", "width", "interleaved"),
    [
        pytest.param(True, False, 4, False, marks=THOROUGH),
        pytest.param(False, True, 1, True, marks=THOROUGH),
        pytest.param(True, False, 16, None, marks=THOROUGH),
    ],
)
def test_the_indexer_chooses_what_the_reference_does(padded, fp8, width, interleaved):
    from baton.kernels import cuda

    torch.manual_seed(0)
    heads, dim = (32 if interleaved else 64, 128) if ON_GPU else (20, 32)
    norm = torch.stack([mean + randn(dim, dtype=torch.float32, scale=0.3) for mean in (1, 0)])
    table = None if interleaved is None else rotation(dim // 2)
    spec = IndexSpec(MOST, max(LENGTHS) + 40, norm, 1e-6, table, bool(interleaved))
    for batch, tokens, *pools in steps(paged(fp8, keys=dim), padded, width):
        q, x = (padded_input(batch, tokens, heads * dim + dim + heads) + 0.2).tensor_split(
            [heads * dim], dim=1
        )
        ours, theirs = (
            lists(ops.index(q, x, spec, keys, batch), tokens)
            for ops, keys in zip((cuda, reference), pools, strict=True)
        )
        # In bf16, rounding decides between the few scores at the bar.
        both = torch.cat([ours, theirs], dim=1).sort().values
        common = ((both.diff() == 0) & (both[:, 1:] >= 0)).sum(1)
        assert torch.equal((ours >= 0).sum(1), (theirs >= 0).sum(1))
        assert ((theirs >= 0).sum(1) - common).max() <= (8 if ON_GPU else 0)


@pytest.mark.parametrize(
    ("levels", "tokens_per_entry"),
    [pytest.param(*each, marks=THOROUGH) for each in [(1, 1), (0, 1), (9, 4)]],
)
def test_of_equal_scores_the_earliest_are_chosen(levels, tokens_per_entry):
    """Small whole numbers, so that the arithmetic is exact on any device."""
    from baton.kernels import cuda

    torch.manual_seed(0)

    def whole(*shape):
        return (randn(*shape) * levels / 2).round().clamp(-levels, levels)

    keys = whole(513, 64 // tokens_per_entry, 16)
    for batch, tokens, *_ in steps(paged(False, keys=16), True, 1):
        queries, weights = whole(batch.shape.tokens, 1, 16), whole(batch.shape.tokens, 1)
        arguments = queries, weights, keys, batch, MOST, max(LENGTHS) + 3, tokens_per_entry
        ours, theirs = (lists(ops.choose(*arguments), tokens) for ops in (cuda, reference))
        assert torch.equal(ours, theirs)
