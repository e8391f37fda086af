"""Kimi Delta Attention: Gated DeltaNet with a decay for each channel of a key.

The decays and the output gate come from low-rank projections, whose first halves every rank has.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.kernels.batch import SCAN_BLOCK_TOKENS, Batch
from baton.kernels.interface import Kernels, Norm
from baton.kernels.matrix import Matrix
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory
from baton.layers.layer import Cache
from baton.layers.linear import Linear, Projection
from baton.layers.recurrent import Recurrent, load_taps, recurrent_layout
from baton.layers.residual import Residual
from baton.loading.weights import Weights
from baton.parallel.rank import Part, grouped


@dataclass
class KDAConfig:
    hidden: int
    heads: Part
    conv_width: int
    eps: float

    def __post_init__(self) -> None:
        # The low rank is a head's width, and is like one group that all heads share.
        self.heads, self.low = grouped(self.heads, Part(1, self.heads.width))

    def layout(self, dtype: str, row: int) -> CacheLayout:
        heads = self.heads
        return recurrent_layout(heads, heads, (heads,) * 3, self.conv_width, dtype, row, kda=True)


class KDA(Recurrent):
    def __init__(self, config: KDAConfig, weights: Weights, norm: Norm) -> None:
        self.norm = norm
        heads, dim, count = config.heads, config.heads.width, weights.rank.count(config.heads)
        # `transformers` has the decay's tensors in a module of their own, but saves them without.
        decay = "forget_gate." * ("forget_gate.A_log" in weights)
        self.spec = DeltaNetSpec(
            *(count, count, dim, dim),
            conv=_taps(weights, heads, config.conv_width),
            decay_rate=_log_rates(weights, f"{decay}A_log", heads).exp(),
            dt_bias=weights.share(f"{decay}dt_bias", [heads]),
            norm=weights.tensor("o_norm.weight", dim),
            eps=config.eps,
            kda=True,
        )
        # An error in a decay would grow with every token, and these matrices are small.
        gates = f"{decay}f", "g"
        small = [Projection.whole(f"{name}_a_proj", config.low) for name in gates]
        small += [Projection.whole("b_proj", heads.of_width(1))]
        inputs = [Projection.whole(f"{name}_proj", heads) for name in "qkv"]
        inputs += [replace(each, unrounded=True) for each in small]
        self.project = Linear.by_outputs(weights, inputs, config.hidden)
        self.gates = [
            Linear.by_outputs(weights.unrounded(), [Projection.whole(f"{name}_b_proj", heads)], dim)
            for name in gates
        ]
        self._both = torch.stack([gate.matrix.widened(weights.dtype) for gate in self.gates])
        for gate, values in zip(self.gates, self._both, strict=True):
            gate.matrices = [Matrix(values)]
        self.output = Linear.by_inputs(weights, "o_proj", config.hidden, heads)
        self.linears = self.project, *self.gates, self.output
        self.layout = config.layout(weights.dtype_name, weights.row_tokens)
        # Beside q, k and v: the decays, and a row of each of a block's two matrices of pairs.
        self.scan_width = self.spec.channels + count * (dim + 2 * SCAN_BLOCK_TOKENS)

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        x, spec = stream.normed, self.spec
        widths = [spec.channels, 2 * spec.key_dim, spec.value_heads]
        qkv, low, b = self.project.project(x, ops).split(widths, dim=1)
        a, z = ops.linear_each(low, self._both, [gate.lora(x) for gate in self.gates])
        memory = RecurrentMemory(*cache.values())
        stream.add_linear(
            ops.delta_net(DeltaInputs(qkv, z, b, a), spec, memory, batch), self.output
        )


def _taps(weights: Weights, heads: Part, width: int) -> Tensor:
    if "conv1d.weight" in weights:  # as `transformers` has them in memory
        return load_taps(weights, [heads] * 3, width)
    return torch.cat([load_taps(weights, [heads], width, f"{name}_conv1d") for name in "qkv"], 1)


def _log_rates(weights: Weights, name: str, heads: Part) -> Tensor:
    own = weights.rank.holds(heads)
    return weights.tensor(name, 1, 1, heads.heads, 1).flatten()[own.start : own.stop]
