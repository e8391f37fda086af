"""The kernels at the two ends of a decode row, and the one that chooses drafts."""

import pytest
import torch

from baton.cache.layout import CacheLayout
from baton.engine.packer import shape_for
from baton.kernels import reference
from baton.kernels.batch import Progress
from baton.kernels.interface import REJECTED
from baton.models.draft_head import rough_copy
from tests.kernels.harness import DEVICE, ON_GPU, Traffic, randn, random_matrix

PLACED = "token", "position", "rotary", "entry", "row_position", "row_journaled"


def traffic_with_drafts():
    traffic = Traffic(CacheLayout(), budget=200, width=6)
    traffic.progress.newest.copy_(torch.arange(len(traffic.progress.newest)) + 100)
    for length in (1, 60, 62):
        traffic.add([length] * length, 20, stop_tokens=(8,) * (length == 60))
    return traffic


def test_rows_are_placed_as_the_reference_places_them():
    from baton.kernels import cuda

    traffic, behind = traffic_with_drafts(), 0
    for step, whole, _ in traffic.steps(padded=True):
        rows = len(step.decodes) + 1
        one = traffic.packer.batch(shape_for(rows, rows, 0, 0), drafting=True)
        behind += int(traffic.progress.rejected[whole.plan.behind].sum())
        for batch, skipped in (one, 2), (whole, 0):
            reference.place_rows(batch, traffic.progress, 64, skipped)
            expected = [getattr(batch, name).clone() for name in PLACED]
            for name in PLACED:
                getattr(batch, name)[: batch.row_start[-1]] = -7
            cuda.place_rows(batch, traffic.progress, 64, skipped)
            torch.testing.assert_close([getattr(batch, name) for name in PLACED], expected)
    assert behind


@pytest.mark.parametrize("forced", [-1, 1])
def test_drafts_are_accepted_up_to_the_first_wrong_one_or_a_stop(forced):
    from baton.kernels import cuda

    torch.manual_seed(0)
    traffic, kept = traffic_with_drafts(), set()
    for _, batch, tokens in traffic.steps(padded=True):
        batch.plan.forced.copy_((batch.plan.length - 1).clamp(-1, forced))
        sampled = batch.token[:tokens].roll(-1) + (torch.rand(tokens, device=DEVICE) < 0.1)
        results = [(sampled.clone(), Progress(*map(torch.clone, traffic.progress))) for _ in "ab"]
        for ops, (own, progress) in zip((cuda, reference), results, strict=True):
            ops.accept(own, batch, progress)
        torch.testing.assert_close(*results)
        for row in own[: batch.row_start[-1]].split(batch.row_start.diff().tolist()):
            kept.add(int((row != REJECTED).sum()))
    assert kept >= {1, 2, 3, 6} if forced < 0 else kept == {0, 1, 2}


@pytest.mark.parametrize("form", ["plain", "fp8 rows"])
def test_a_draft_is_the_heads_own_choice_though_a_rough_copy_is_searched(form):
    from baton.kernels import cuda

    torch.manual_seed(0)
    vocab, width, rows = (248320, 2560, 48) if ON_GPU else (700, 128, 16)
    head, x = random_matrix(vocab, width, form), randn(rows, width)
    rough = None if head.bits else rough_copy(head)
    out = torch.zeros((rows, 3), dtype=torch.int32, device=DEVICE)
    cuda.draft(x, head, rough, out[:, 1])
    logits = x.float() @ head.widened(torch.float32).T
    assert (out[:, 1] == logits.argmax(-1)).sum() >= rows - 2 * ON_GPU
    assert not out[:, ::2].any()
    if rough:
        assert ((x.float() @ rough.widened(torch.float32).T).argmax(-1) != out[:, 1]).any()
    cuda.draft(x * torch.nan, head, rough, out[:, 0])
    assert 0 <= out.min() <= out.max() < vocab
