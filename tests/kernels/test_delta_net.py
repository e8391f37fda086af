import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import DeltaNetSpec
from baton.kernels.reference.delta_net import scan
from baton.layers.delta_net import DeltaNetConfig
from baton.parallel.rank import Part
from baton.scheduler.step import JOURNAL_STEPS
from tests.kernels.harness import (
    DEVICE,
    DTYPE_NAME,
    ON_GPU,
    ROWS,
    Traffic,
    assert_close,
    padded_input,
    randn,
    recurrent_memory,
    settle,
)

# (key_heads, value_heads, dim). Only 128 goes through FlashInfer.
SHAPES = [(1, 2, 16)]
if ON_GPU:
    SHAPES += [(16, 32, 128), (16, 48, 128), (2, 2, 64)]


def make_spec(key_heads, heads, dim):
    channels = (2 * key_heads + heads) * dim
    small = {"dtype": torch.float32, "scale": 0.5}
    rates = torch.linspace(-7, -1, heads, device=DEVICE).exp()
    weights = randn(4, channels, **small), rates, randn(heads, **small), 1 + randn(dim, **small)
    return DeltaNetSpec(key_heads, heads, dim, dim, *weights, 1e-6)


@pytest.mark.parametrize(("padded", "width"), ROWS)
@pytest.mark.parametrize(("key_heads", "heads", "dim"), SHAPES)
def test_outputs_and_checkpoints_match_the_reference(key_heads, heads, dim, padded, width):
    from baton.kernels import cuda

    torch.manual_seed(0)
    spec = make_spec(key_heads, heads, dim)
    config = DeltaNetConfig(0, Part(key_heads, dim), Part(heads, dim), 4, 0)
    traffic = Traffic(config.layout(DTYPE_NAME, width), 1000 if ON_GPU else 90, width=width)
    sides = (cuda, traffic.ours), (reference, traffic.theirs)
    # Without drafts, the replies end with 2, 1, all and 5 steps in their journals.
    traffic.add([1], JOURNAL_STEPS + 3)
    traffic.add([2] * 2, 2)
    traffic.add([3] * (1500 if ON_GPU else 100), JOURNAL_STEPS + 1, hints=(9, 20, 88))
    traffic.add([3] * 20 + [4], 6)

    for step, batch, tokens in traffic.steps(padded):
        settle(traffic, step, sides)
        if tokens:
            x = padded_input(batch, tokens, spec.channels + heads * (dim + 2))
            ours, theirs = (
                ops.delta_net(x, spec, recurrent_memory(pools, 1), batch) for ops, pools in sides
            )
            assert_close(ours[:tokens], theirs[:tokens], narrow=dim == 16)

    slots = [each.slot for each in traffic.scheduler.memory.tree.checkpoints.values()]
    assert len(slots) >= 7
    for name in ("state", "window"):
        assert_close(*(pools.views[name][slots, 1] for _, pools in sides))


def test_the_reference_scan_equals_the_rule_applied_token_by_token():
    torch.manual_seed(0)
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 150, 2, 8), dim=-1)
    log_decay, beta, start = -torch.rand(150, 2) / 9, torch.rand(150, 2), torch.randn(2, 8, 8)
    state, outputs = start, []
    for t in range(150):
        state = state * log_decay[t, :, None, None].exp()
        update = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + update[:, :, None] * k[t, :, None, :]
        outputs.append(torch.einsum("hvk,hk->hv", state, q[t]))
    torch.testing.assert_close(scan(q, k, v, log_decay, beta, start), (torch.stack(outputs), state))
