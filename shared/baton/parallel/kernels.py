"""The operations whose results span the ranks. All others run on a rank's own heads unchanged."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import ExpertsSpec, Kernels, Mamba2Spec, Residual
from baton.parallel.rank import Rank


class ParallelKernels:
    """Every rank has the whole residual stream. Only the first counts it into a layer's sum."""

    def __init__(self, ops: Kernels, rank: Rank) -> None:
        self._ops = ops
        self._rank = rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def add_linear(self, residual: Residual, x: Tensor, weight: Tensor) -> None:
        if not self._rank.leads:
            residual.values.zero_()
        self._ops.add_linear(residual, x, weight)
        _sum(residual)

    def add_experts(self, residual: Residual, x: Tensor, spec: ExpertsSpec) -> None:
        if not self._rank.leads:
            x = x.clone()
            residual.values.zero_()
        self._ops.add_experts(residual, x, spec)
        _sum(residual)

    def gated_norm(self, y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
        if spec.sharers == 1:
            return self._ops.gated_norm(y, z, spec)
        gated = y.float() * F.silu(z.float())
        means = gated.new_zeros((self._rank.degree // spec.sharers, len(y), 1))
        own = means[self._rank.index // spec.sharers]
        own += gated.square().mean(-1, keepdim=True) / spec.sharers
        dist.all_reduce(means)
        return (gated * (own + spec.eps).rsqrt() * spec.norm).to(z.dtype)


def _sum(residual: Residual) -> None:
    dist.all_reduce(residual.values)
    residual.squares = None
