"""DeepSeek-V4's residual streams, around layers that are one product each."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as theirs

from baton.errors import SetupError
from baton.kernels import reference
from baton.kernels.interface import Normed
from baton.layers.linear import Linear
from baton.layers.streams import HyperConnections
from baton.loading.tensors import StoredTensors
from baton.loading.weights import Weights
from baton.parallel.rank import Rank
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    ON_GPU,
    THOROUGH,
    assert_close,
    normed,
    randn,
    random_matrix,
)

# (rows, hidden, streams)
CASES = [(1, 72, 4), *(pytest.param(*each, marks=THOROUGH) for each in [(1, 1040, 3), (5, 16, 1)])]
if ON_GPU:
    CASES = [(rows, hidden, 4) for rows in (1, 32, 3000) for hidden in (4096, 7168)]


class Block:
    """One block and the head, in `transformers` and in Baton."""

    def __init__(self, folder, hidden, count):
        torch.manual_seed(0)
        # Too few rounds to converge, and a large epsilon, so that both show.
        config = DeepseekV4Config(
            hidden_size=hidden, hc_mult=count, hc_sinkhorn_iters=3, hc_eps=0.02
        )
        own = {name: theirs.DeepseekV4HyperConnection(config) for name in ("attn_hc", "ffn_hc")}
        self.modules = torch.nn.ModuleDict(own | {"hc_head": theirs.DeepseekV4HyperHead(config)})
        for tensor in self.modules.requires_grad_(False).parameters():
            tensor.normal_(std=2 * (count * hidden) ** -0.5 if tensor.dim() == 2 else 1)
        save_file(self.modules.state_dict(), file := folder / "model.safetensors")
        weights = Weights(StoredTensors([file]), DEVICE, DTYPE, Rank())
        self.connections = HyperConnections(config, [weights], weights)
        self.modules.to(DEVICE)
        self.norms = [normed(randn(1, hidden)).norm for _ in range(3)]
        self.layers = [[random_matrix(hidden, hidden) for _ in range(2)] for _ in range(2)]

    def run(self, ops, x):
        first = Normed(x.clone(), self.norms[0])
        stream = self.connections.open(first, self.norms[1:], 1.0, Rank(), ops)
        for up, down in self.layers:
            stream.add_linear(ops.linear(stream.normed, [up]), Linear([down]))
        assert stream.normed.values.data_ptr() == first.values.data_ptr()
        return stream.normed.values, stream.outputs

    def expected(self, x):
        *mixers, head = self.modules.values()
        x = x.float().view(1, len(x), -1, len(self.norms[0].weight))
        x = x.expand(-1, -1, head.hc_mult, -1).contiguous()
        for mixer, norm, (up, down) in zip(mixers, self.norms, self.layers, strict=False):
            post, comb, read = mixer(x)
            result = reference.linear(Normed(read[0], norm), [up]) @ down.values.float().T
            x = post[..., None] * result[:, None] + comb.mT @ x
        return head(x)[0], x[0].flatten(1)


@pytest.mark.parametrize("begun", ["from one row", "apart"])
@pytest.mark.parametrize(("rows", "hidden", "count"), CASES)
def test_both_kinds_of_kernel_mix_as_transformers_does(cuda, tmp_path, rows, hidden, count, begun):
    block, x = (
        Block(tmp_path, hidden, count),
        randn(rows, hidden * (count if begun == "apart" else 1)),
    )
    for ops in reference, cuda:
        for ours, exact in zip(block.run(ops, x), block.expected(x), strict=True):
            assert_close(ours, exact, narrow=True)


@pytest.mark.parametrize("rows", [pytest.param(300 if ON_GPU else 34, marks=THOROUGH)])
def test_many_rows_with_padding_and_weights_in_two_terms(cuda, tmp_path, monkeypatch, rows):
    from baton.kernels.cuda import streams
    from baton.kernels.streams import Streams

    monkeypatch.setattr(streams, "FEW_ROWS", 0)
    mixer = Block(tmp_path, 272, 4).connections._mixers[0]
    if not ON_GPU:
        object.__setattr__(mixer, "weights", torch.cat([mixer.weights * 0.75, mixer.weights / 4]))
    before = Streams(randn(rows, 4, 272), randn(rows, 5, 4, dtype=torch.float32), randn(rows, 272))
    before.values[-1] = torch.nan
    outs = [normed(randn(rows, 272)) for _ in range(2)]
    ours, exact = (
        ops.mix_streams(before, mixer, out)
        for ops, out in zip((cuda, reference), outs, strict=True)
    )
    assert_close(outs[0].values[:-1], outs[1].values[:-1])
    assert_close(ours.values[:-1], exact.values[:-1])
    assert_close(ours.gates[:-1], exact.gates[:-1])
    assert not ours.result.any()


def test_too_many_streams_are_refused():
    with pytest.raises(SetupError, match="hc_mult=9"):
        HyperConnections(DeepseekV4Config(hc_mult=9), [], None)
