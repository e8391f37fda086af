"""Mamba-2, which keeps its state in the slot and its decode steps in the journal."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm
from baton.kernels.recurrent import Mamba2Spec, RecurrentMemory
from baton.layers.layer import Cache
from baton.layers.linear import Linear, Projection
from baton.layers.recurrent import Recurrent, load_taps, recurrent_layout
from baton.layers.residual import Residual
from baton.loading.weights import Weights
from baton.parallel.collectives import all_reduce
from baton.parallel.rank import Part, grouped

MAX_TIME_STEP = 1e30  # for a limit of infinity


@dataclass
class Mamba2Config:
    hidden: int
    inner: Part  # the heads of u and of z
    groups: Part  # of b and of c, each as wide as the state
    conv_width: int
    eps: float
    dt_limit: tuple[float, float] | None = None
    conv_bias: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        self.inner, self.groups = grouped(self.inner, self.groups)

    @property
    def channels(self) -> tuple[Part, ...]:
        return self.inner, self.groups, self.groups

    def layout(self, dtype: str, row: int) -> CacheLayout:
        return recurrent_layout(self.groups, self.inner, self.channels, self.conv_width, dtype, row)


class Mamba2(Recurrent):
    def __init__(self, config: Mamba2Config, weights: Weights, norm: Norm) -> None:
        self.norm = norm
        self._rank = rank = weights.rank
        inner, groups, heads = config.inner, config.groups, [config.inner.of_width(1)]
        self._groups, self._own_groups = groups.heads, rank.holds(groups)
        self._group_width = inner.size // groups.heads
        self.divides_a_group = sum(each.count(groups) for each in rank.all()) > groups.heads
        conv = load_taps(weights, config.channels, config.conv_width)
        least, most = config.dt_limit or (0.0, MAX_TIME_STEP)
        self.spec = Mamba2Spec(
            rank.count(inner),
            rank.count(groups),
            head_dim=inner.width,
            state_dim=groups.width,
            conv=conv,
            conv_bias=weights.share("conv1d.bias", config.channels)
            if config.conv_bias
            else conv.new_zeros(conv.shape[1]),
            decay_rate=weights.share("A_log", heads).exp(),
            dt_bias=weights.share("dt_bias", heads),
            dt_limit=(float(least), min(float(most), MAX_TIME_STEP)),
            skip=weights.share("D", heads),
            norm=weights.share("norm.weight", [inner]),
            eps=config.eps,
        )
        inputs = Projection.split("in_proj", inner, *config.channels, *heads)
        self.project = Linear.by_outputs(weights, inputs, config.hidden, config.bias)
        self.output = Linear.by_inputs(weights, "out_proj", config.hidden, inner, config.bias)
        self.linears = self.project, self.output
        self.layout = config.layout(weights.dtype_name, weights.row_tokens)

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        x = self.project.project(stream.normed, ops)
        y = ops.mamba2(x, self.spec, RecurrentMemory(*cache.values()), batch)
        z = x[:, : self.spec.inner]
        norm = self._norm_across if self.divides_a_group else ops.gated_norm
        stream.add_linear(norm(y, z, self.spec), self.output)

    def skip(self, stream: Residual) -> None:
        if self.divides_a_group:
            self._sum_by_group(stream.normed.values[:, :0].float())
        super().skip(stream)

    def _norm_across(self, y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
        """The gated norm, where several ranks may have pieces of one group."""
        gated = (y.float() * F.silu(z.float())).unflatten(1, (spec.groups, -1))
        means = self._sum_by_group(gated.square().sum(-1)) / self._group_width
        return ((gated * (means + spec.eps).rsqrt()[..., None]).flatten(1) * spec.norm).to(z.dtype)

    def _sum_by_group(self, own: Tensor) -> Tensor:
        """Of [tokens, this rank's groups], over the ranks."""
        first, end = self._own_groups.start, self._own_groups.stop
        every = own.new_zeros((len(own), self._groups))
        every[:, first:end] = own
        all_reduce(every, self._rank)
        return every[:, first:end]
