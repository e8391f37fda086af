"""Mamba-2, which keeps its state in the slot and its decode steps in the journal."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Mamba2Spec, Norm, RecurrentMemory
from baton.layers.layer import Cache
from baton.layers.linear import Linear, Projection
from baton.layers.recurrent import Recurrent, load_taps, recurrent_layout
from baton.layers.residual import Residual
from baton.loading.weights import Weights
from baton.parallel.collectives import all_reduce
from baton.parallel.rank import Part

MAX_TIME_STEP = 1e30  # for a limit of infinity


@dataclass(frozen=True)
class Mamba2Config:
    hidden: int
    inner: Part  # the heads of u and of z
    groups: Part  # of b and of c, each as wide as the state
    conv_width: int
    eps: float
    dt_limit: tuple[float, float] | None = None
    conv_bias: bool = True
    bias: bool = False

    @property
    def channels(self) -> tuple[Part, ...]:
        return self.inner, self.groups, self.groups

    def layout(self, dtype: str, row: int) -> CacheLayout:
        return recurrent_layout(self.groups, self.inner, self.channels, self.conv_width, dtype, row)


class Mamba2(Recurrent):
    def __init__(self, config: Mamba2Config, weights: Weights, norm: Norm) -> None:
        self.norm = norm
        self._rank = rank = weights.rank
        inner, groups, heads = config.inner, config.groups, [Part(config.inner.heads)]
        counts = (
            rank.count(inner.heads, "Mamba heads"),
            rank.count(groups.heads, "Mamba groups", copies=True),
        )
        self.sharers = max(rank.degree // groups.heads, 1)  # ranks that have a piece of one group
        conv = load_taps(weights, config.channels, config.conv_width)
        least, most = config.dt_limit or (0.0, MAX_TIME_STEP)
        self.spec = Mamba2Spec(
            *counts,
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
        gated = ops.gated_norm(y, z, self.spec) if self.sharers == 1 else self._norm_across(y, z)
        stream.add_linear(gated, self.output)

    def _norm_across(self, y: Tensor, z: Tensor) -> Tensor:
        """The gated norm of a group that several ranks share."""
        gated = y.float() * F.silu(z.float())
        means = gated.new_zeros((self._rank.degree // self.sharers, len(y), 1))
        own = means[self._rank.index // self.sharers]
        own += gated.square().mean(-1, keepdim=True) / self.sharers
        all_reduce(means, self._rank)
        return (gated * (own + self.spec.eps).rsqrt() * self.spec.norm).to(z.dtype)
