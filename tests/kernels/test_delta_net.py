from unittest.mock import Mock

import pytest
import torch

from baton.kernels import reference
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec
from baton.kernels.reference.delta_net import scan
from baton.layers.delta_net import DeltaNetConfig
from baton.layers.kda import KDAConfig
from baton.parallel.rank import Part
from baton.scheduler.step import JOURNAL_STEPS
from tests.kernels.harness import (
    DEVICE,
    DTYPE_NAME,
    ON_GPU,
    ROWS,
    THOROUGH,
    Traffic,
    assert_close,
    padded_input,
    randn,
    recurrent_memory,
    settle,
)

# (KDA, key_heads, value_heads, dim). Only DeltaNet's 128 goes through FlashInfer.
SHAPES = [(False, 1, 2, 16), pytest.param(True, 2, 2, 16, marks=THOROUGH)]
if ON_GPU:
    SHAPES += [(False, 16, 32, 128), (False, 16, 48, 128), (False, 2, 2, 64)]
    SHAPES += [(True, 32, 32, 128), (True, 11, 11, 128)]


def make_spec(kda, key_heads, heads, dim):
    """In every head of KDA, a token's log decays go from -0.001 to about -40."""
    channels = (2 * key_heads + heads) * dim
    small = {"dtype": torch.float32, "scale": 0.5}
    rates, biases = torch.linspace(-7, -1, heads, device=DEVICE).exp(), randn(heads, **small)
    if kda:
        rates = torch.linspace(8, 16, heads, device=DEVICE)
        biases = torch.linspace(-10, 2, dim, device=DEVICE).repeat(heads)
    weights = randn(4, channels, **small), rates, biases, 1 + randn(dim, **small)
    return DeltaNetSpec(key_heads, heads, dim, dim, *weights, 1e-6, kda)


def make_inputs(spec, batch, tokens):
    heads = spec.value_heads
    widths = [spec.channels, heads * spec.value_dim, heads, heads]
    x = DeltaInputs(*padded_input(batch, tokens, sum(widths)).split(widths, dim=1))
    if spec.kda:
        return x._replace(z=x.z.contiguous(), a=padded_input(batch, tokens, heads * spec.key_dim))
    return x


def make_layout(spec, width):
    keys, values = Part(spec.key_heads, spec.key_dim), Part(spec.value_heads, spec.value_dim)
    config = KDAConfig(0, keys, 4, 0) if spec.kda else DeltaNetConfig(0, keys, values, 4, 0)
    return config.layout(DTYPE_NAME, width)


def check_traffic(spec, traffic, padded, checkpoints):
    from baton.kernels import cuda

    sides = (cuda, traffic.ours), (reference, traffic.theirs)
    for step, batch, tokens in traffic.steps(padded):
        settle(traffic, step, sides)
        if tokens:
            x = make_inputs(spec, batch, tokens)
            ours, theirs = (
                ops.delta_net(x, spec, recurrent_memory(pools, 1), batch) for ops, pools in sides
            )
            assert_close(ours[:tokens], theirs[:tokens], narrow=spec.key_dim == 16)

    slots = [each.slot for each in traffic.scheduler.memory.tree.checkpoints.values()]
    assert len(slots) >= checkpoints
    for name in ("state", "window"):
        assert_close(*(pools.views[name][slots, 1] for _, pools in sides))


@pytest.mark.parametrize(("padded", "width"), ROWS)
@pytest.mark.parametrize(("kda", "key_heads", "heads", "dim"), SHAPES)
def test_outputs_and_checkpoints_match_the_reference(kda, key_heads, heads, dim, padded, width):
    torch.manual_seed(0)
    spec = make_spec(kda, key_heads, heads, dim)
    traffic = Traffic(make_layout(spec, width), 1000 if ON_GPU else 90, width=width)
    # Without drafts, the replies end with 2, 1, all and 5 steps in their journals.
    traffic.add([1], JOURNAL_STEPS + 3)
    traffic.add([2] * 2, 2)
    traffic.add([3] * (1500 if ON_GPU else 100), JOURNAL_STEPS + 1, hints=(9, 20, 88))
    traffic.add([3] * 20 + [4], 6)
    check_traffic(spec, traffic, padded, checkpoints=7)


@pytest.mark.parametrize(
    ("kda", "key_heads"), [(False, 1), pytest.param(True, 2, marks=THOROUGH)], ids=["plain", "kda"]
)
def test_few_rows_take_one_kernel_and_leave_the_same_journal(kda, key_heads, monkeypatch):
    """Two rows are too many here, so the two ways take turns at one sequence."""
    from baton.kernels.cuda import delta_token
    from baton.kernels.cuda.launch import Chip

    torch.manual_seed(0)
    spec, run_tokens = make_spec(kda, key_heads, 2, 128), Mock(wraps=delta_token.run_tokens)
    monkeypatch.setattr(delta_token, "chip", lambda: Chip(4, hopper=ON_GPU))
    monkeypatch.setattr(delta_token, "run_tokens", run_tokens)
    traffic = Traffic(make_layout(spec, 1), 90)
    traffic.add([1] * 5, JOURNAL_STEPS + 3)
    traffic.add([2] * 2, 3)
    check_traffic(spec, traffic, padded=True, checkpoints=2)
    assert run_tokens.call_count == JOURNAL_STEPS


@pytest.mark.parametrize("case", ["repeated token", "huge decays"])
def test_kda_stays_exact_at_its_extremes(case):
    """Equal keys that never decay make the block's system as hard to solve as it can be."""
    from baton.kernels import cuda

    torch.manual_seed(0)
    spec = make_spec(True, 1, 1, 128 if ON_GPU else 16)
    traffic, token = Traffic(make_layout(spec, 1), 200), randn(spec.key_dim)
    traffic.add([1] * 70, 3)
    for _, batch, tokens in traffic.steps(padded=False):
        if not tokens:
            continue
        x = make_inputs(spec, batch, tokens)
        if case == "repeated token":
            q_and_k = slice(2 * spec.key_dim)
            spec.conv[:, q_and_k] = 0.3
            x.qkv[:, q_and_k], x.b[:], x.a[:] = token.repeat(2), 8, -30
        else:
            x.a[::5, ::3] = 1e4
        ours, theirs = (
            ops.delta_net(x, spec, recurrent_memory(pools, 1), batch)
            for ops, pools in ((cuda, traffic.ours), (reference, traffic.theirs))
        )
        assert_close(ours, theirs, allowed=0.08 if ON_GPU else 1e-4)  # bf16 alone makes it 0.03


@pytest.mark.parametrize(("decays", "strongest"), [(1, 0.1), (8, 30.0)])
def test_the_reference_scan_equals_the_rule_applied_token_by_token(decays, strongest):
    torch.manual_seed(0)
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 150, 2, 8), dim=-1)
    log_decay = -torch.rand(150, 2, decays) * strongest * torch.logspace(0, -4, decays)
    beta, start = torch.rand(150, 2), torch.randn(2, 8, 8)
    state, outputs = start, []
    for t in range(150):
        state = state * log_decay[t, :, None].exp()
        update = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + update[:, :, None] * k[t, :, None, :]
        outputs.append(torch.einsum("hvk,hk->hv", state, q[t]))
    torch.testing.assert_close(scan(q, k, v, log_decay, beta, start), (torch.stack(outputs), state))
