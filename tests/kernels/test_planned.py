"""The plan for FlashInfer's latent attention. On Hopper, test_latent.py runs the kernel itself."""

from types import SimpleNamespace

import pytest
import torch

from baton.engine import packer
from baton.kernels import reference
from baton.kernels.latent import Latents, LatentSpec
from tests.kernels.harness import THOROUGH, Traffic, assert_close, padded_input, randn
from tests.kernels.test_latent import paged


class PlainKernel:
    """Does what a plan says, and keeps each team's works."""

    def __init__(self):
        self.teams, self.tokens = [], set()

    def __call__(self, scratch, tables, info, q, q_shared, latent, shared, pages, out, *rest):
        from baton.kernels.cuda.attend_planned import Plan

        (size, teams, *offsets, _, weights_at), (_, _, heads, page, scale, *_) = info, rest
        plan = Plan(*(tables.flatten()[offset // 4 :].tolist() for offset in offsets))
        parts = scratch[:weights_at].view(out.dtype).view(-1, out.shape[2]).fill_(torch.nan)
        weights = scratch[weights_at:].view(torch.float32)
        asking, out = torch.cat([q, q_shared], 2).flatten(0, 1).float(), out.flatten(0, 1)
        self.teams = [range(*plan.work_indptr[team : team + 2]) for team in range(teams)]
        self.plan = plan
        for work in range(plan.work_indptr[teams]):
            w = SimpleNamespace(**{name: table[work] for name, table in plan._asdict().items()})
            self.tokens.add(w.q_indptr)
            assert w.q_start == 0 and 0 < w.q_len * heads <= 64 * size
            assert w.kv_start % 64 == 0 and w.kv_start < w.kv_end <= w.kv_len
            at = torch.arange(w.kv_start, w.kv_end, device=q.device)
            own = pages[w.kv_indptr + at // page], at % page
            entries = torch.cat([latent[own], shared[own]], 1).float()
            nth = torch.arange(w.q_len * heads, device=q.device)
            scores = asking[w.q_indptr * heads + nth] @ entries.T * scale
            scores[at > (w.kv_len - w.q_len + nth // heads)[:, None]] = -torch.inf
            found = (scores.softmax(1).nan_to_num() @ entries[:, : out.shape[1]]).to(out.dtype)
            if w.partial_indptr < 0:
                out[w.q_indptr * heads + nth] = found
            else:
                parts[w.partial_indptr + nth] = found
                weights[w.partial_indptr + nth] = scores.logsumexp(1)
        for start, end, first, last, stride in list(zip(*plan[3:8], strict=False))[: size * teams]:
            for nth in range(end - start):
                own = slice(first + nth, last, stride)
                out[start + nth] = weights[own].softmax(0) @ parts[own].float()


@pytest.fixture
def kernel(monkeypatch):
    from baton.kernels.cuda import attend_planned

    kernel = PlainKernel()
    monkeypatch.setattr(attend_planned, "kernel_for", lambda *_: kernel)
    monkeypatch.setattr(attend_planned, "LEAST_ROWS", 1)
    monkeypatch.setattr(attend_planned, "AT_ONCE", 32)
    return kernel


def attend_both(traffic, batch, tokens, spec):
    from baton.kernels import cuda

    q, x = (padded_input(batch, tokens, width) for width in (len(spec.up) * 32, 32))
    ours, theirs = (
        ops.latent_attention(
            q, x, spec, Latents(views["latent"][:, 1], views["shared"][:, 1]), batch, None
        )
        for ops, views in ((cuda, traffic.ours.views), (reference, traffic.theirs.views))
    )
    assert_close(ours[:tokens], theirs[:tokens])


@pytest.mark.parametrize(
    ("heads", "padded", "width"),
    [(24, False, 8), pytest.param(3, True, 1, marks=THOROUGH)],
)
def test_following_the_plan_gives_the_attention(kernel, heads, padded, width, monkeypatch):
    """Rows with drafts cross blocks, and the first chunk of a step that is not padded is apart."""
    torch.manual_seed(0)
    monkeypatch.setattr(packer, "LONG_CHUNK_PAIRS", 1500)
    spec = LatentSpec(randn(heads, 32, 16, scale=0.25), 16, 1 + randn(16).float(), 1e-6, 0.3, None)
    traffic = Traffic(paged(False, latent=16, shared=16), budget=90, width=width)
    for number, length in enumerate((60, 1, 125)):
        traffic.add([number] * length, 2 + width)
    for _, batch, tokens in traffic.steps(padded):
        attend_both(traffic, batch, tokens, spec)
        if (apart := batch.long_chunk) and not apart.position:
            assert apart.start not in kernel.tokens
        kernel.tokens.clear()


def test_a_long_row_among_short_ones_is_spread_over_all_processors(kernel):
    from baton.kernels.cuda.attend_planned import OVERHEAD, attend_planned

    traffic = Traffic(paged(False, latent=16, shared=16), budget=1 << 15, pages=600)
    for number, length in enumerate((5, 30000, 70, 200)):
        traffic.add([number] * length, 2)
    *_, (_, batch, _) = traffic.steps(False)
    queries, pages = Latents(*randn(2, 4, 1, 16)), Latents(*randn(2, 600, 64, 16))
    attend_planned(kernel, queries, pages, batch, randn(4, 1, 16), 1.0, 1.0, rows=True)
    plan = kernel.plan
    loads = [sum(plan.kv_end[w] - plan.kv_start[w] for w in works) for works in kernel.teams]
    assert sum(loads) == 6 + 30001 + 71 + 201
    assert max(loads) <= 64 * -(-(1 + 469 + 2 + 4 + 4 * OVERHEAD.value) // len(loads))
