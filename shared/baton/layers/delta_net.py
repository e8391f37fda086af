"""Gated DeltaNet, which keeps its state in the slot and its decode steps in the journal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.cache.layout import CacheLayout
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory
from baton.layers.layer import Cache
from baton.layers.linear import Linear, Projection
from baton.layers.recurrent import Recurrent, load_taps, recurrent_layout
from baton.layers.residual import Residual
from baton.loading.weights import Weights
from baton.parallel.rank import Part, grouped


@dataclass
class DeltaNetConfig:
    hidden: int
    keys: Part  # the heads of q and of k
    values: Part  # of v and of z
    conv_width: int
    eps: float

    def __post_init__(self) -> None:
        self.values, self.keys = grouped(self.values, self.keys)

    @property
    def channels(self) -> tuple[Part, ...]:
        return self.keys, self.keys, self.values

    @property
    def gates(self) -> Part:
        """The heads of b and of a."""
        return self.values.of_width(1)

    def layout(self, dtype: str, row: int) -> CacheLayout:
        return recurrent_layout(self.keys, self.values, self.channels, self.conv_width, dtype, row)


class DeltaNet(Recurrent):
    def __init__(
        self, config: DeltaNetConfig, weights: Weights, norm: Norm, inputs: Sequence[Projection]
    ) -> None:
        """`inputs` say where the checkpoint has q, k, v, z, b and a."""
        self.norm = norm
        rank, keys, values = weights.rank, config.keys, config.values
        self.spec = DeltaNetSpec(
            value_heads=rank.count(values),
            key_heads=rank.count(keys),
            key_dim=keys.width,
            value_dim=values.width,
            conv=load_taps(weights, config.channels, config.conv_width),
            decay_rate=weights.share("A_log", [config.gates]).exp(),
            dt_bias=weights.share("dt_bias", [config.gates]),
            norm=weights.tensor("norm.weight", values.width),
            eps=config.eps,
        )
        # An error in a decay would grow with every token, and these two are tiny.
        gates = [replace(each, unrounded=True) for each in inputs[4:]]
        self.project = Linear.by_outputs(weights, [*inputs[:4], *gates], config.hidden)
        self.output = Linear.by_inputs(weights, "out_proj", config.hidden, values)
        self.linears = self.project, self.output
        self.layout = config.layout(weights.dtype_name, weights.row_tokens)
        self.scan_width = self.spec.channels + rank.count(values) * values.width  # with the results

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        spec, heads = self.spec, self.spec.value_heads
        widths = [spec.channels, heads * spec.value_dim, heads, heads]
        x = DeltaInputs(*self.project.project(stream.normed, ops).split(widths, dim=1))
        found = ops.delta_net(x, spec, RecurrentMemory(*cache.values()), batch)
        stream.add_linear(found, self.output)
