import os
import subprocess
import sys

import pytest
import torch

from baton.kernels import reference
from baton.kernels.recurrent import Mamba2Spec
from baton.kernels.reference.mamba2 import scan
from baton.layers.mamba2 import Mamba2Config
from baton.parallel.rank import Part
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
from tests.support.servers import ROOT

# (heads, groups, head_dim, state_dim). Bamba-9B's are (128, 1, 64, 128).
SHAPES = [(4, 2, 16, 16)]
if ON_GPU:
    SHAPES += [(128, 1, 64, 128), (48, 2, 32, 128), (8, 1, 128, 256), (64, 8, 64, 128)]


def make_spec(heads, groups, dim, state):
    def small(*shape):
        return randn(*shape, dtype=torch.float32, scale=0.5)

    channels = heads * dim + 2 * groups * state
    rates = torch.linspace(-7, 1, heads, device=DEVICE).exp()
    weights = small(4, channels), small(channels), rates, small(heads), (0.2, 2.0), small(heads)
    return Mamba2Spec(heads, groups, dim, state, *weights, 1 + small(heads * dim), 1e-5)


@pytest.mark.parametrize(("padded", "width"), ROWS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_outputs_and_checkpoints_match_the_reference(shape, padded, width):
    from baton.kernels import cuda

    torch.manual_seed(0)
    spec = make_spec(*shape)
    parts = Part(spec.heads, spec.head_dim), Part(spec.groups, spec.state_dim)
    layout = Mamba2Config(0, *parts, 4, 0).layout(DTYPE_NAME, width)
    traffic = Traffic(layout, 1000 if ON_GPU else 95, width=width)
    sides = (cuda, traffic.ours), (reference, traffic.theirs)
    traffic.add([1], 40 if ON_GPU else 19)
    traffic.add([2] * 2, 2)
    traffic.add([3] * (1500 if ON_GPU else 100), 2, hints=(9, 20, 88))
    traffic.add([3] * 20 + [4], 2)

    for step, batch, tokens in traffic.steps(padded):
        settle(traffic, step, sides)
        if tokens:
            x = padded_input(batch, tokens, spec.inner + spec.channels + spec.heads)
            ours, theirs = (
                ops.gated_norm(
                    ops.mamba2(x, spec, recurrent_memory(pools, 1), batch),
                    x[:, : spec.inner],
                    spec,
                )
                for ops, pools in sides
            )
            assert_close(ours[:tokens], theirs[:tokens], narrow=spec.state_dim == 16)

    slots = [each.slot for each in traffic.scheduler.memory.tree.checkpoints.values()]
    assert len(slots) >= 7
    for name in ("state", "window"):
        assert_close(*(pools.views[name][slots, 1] for _, pools in sides))
    assert traffic.ours.views["state"][1:, 0].isnan().all(), "another layer's state was written"


def test_the_scan_compiles_for_hopper_without_wgmma():
    """It needs no GPU, but a process in which Triton does not interpret."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.hopper"]
    ptx = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, check=True).stdout
    assert b"mma.sync" in ptx and b"wgmma" not in ptx


def test_the_reference_scan_equals_the_rule_applied_token_by_token():
    torch.manual_seed(0)
    update, (b, c) = torch.randn(150, 4, 8), torch.randn(2, 150, 2, 6) / 4
    log_decay, start = -torch.rand(150, 4) / 9, torch.randn(4, 8, 6)
    state, outputs, group = start, [], [0, 0, 1, 1]
    for t in range(150):
        state = state * log_decay[t, :, None, None].exp()
        state = state + update[t, :, :, None] * b[t, group, None, :]
        outputs.append(torch.einsum("hdn,hn->hd", state, c[t, group]))
    torch.testing.assert_close(scan(update, b, c, log_decay, start), (torch.stack(outputs), state))
