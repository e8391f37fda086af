"""DeepSeek-V4's residual streams (manifold-constrained hyper-connections, mHC)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.interface import Kernels, Norm, Normed
from baton.kernels.streams import Mixer, Streams
from baton.layers.residual import Connections, Residual
from baton.layers.routing import as_terms
from baton.loading.config import Config
from baton.loading.weights import Weights
from baton.parallel.collectives import all_reduce
from baton.parallel.rank import Rank

MAX_STREAMS = 8  # a GPU's kernel has a tile of each in registers


class HyperConnections(Connections):
    """Every rank has all of their weights."""

    def __init__(self, config: Config, blocks: Sequence[Weights], head: Weights) -> None:
        """Each of `blocks` has an attention layer and then a feed-forward layer."""
        self.count = count = config.hc_mult
        if not 1 <= count <= MAX_STREAMS:
            raise SetupError(f"A model with hc_mult={count} is not supported.")
        self._mixers = [
            _load_mixer(config, block.at(name), "", [count, count, count * count])
            for block in blocks
            for name in ("attn_hc", "ffn_hc")
        ]
        self._mixers.append(_load_mixer(config, head.at("hc_head"), "hc_", [count]))
        self.nbytes = sum(mixer.weights.nbytes for mixer in self._mixers)

    def open(
        self, first: Normed, norms: Sequence[Norm], scale: float, rank: Rank, ops: Kernels
    ) -> Residual:
        return MixedResidual(first, norms, scale, rank, ops, self._mixers)


class MixedResidual(Residual):
    """Layers read a mixture of the streams, and add to rows of zeros, which are then mixed in."""

    def __init__(
        self,
        first: Normed,
        norms: Sequence[Norm],
        scale: float,
        rank: Rank,
        ops: Kernels,
        mixers: Sequence[Mixer],
    ) -> None:
        """`first` has each token's streams side by side, or else one row that all begin as."""
        super().__init__(first, [first.norm, *norms], scale, rank, ops)
        values = first.values.unflatten(1, (-1, len(first.norm.weight)))
        self._streams = Streams(values.expand(-1, len(mixers[-1].base), -1))
        self._mixers = list(reversed(mixers))  # those that follow, down to the head's
        self._last = values.flatten(0, 1)[: len(values)]  # takes what the head is to read
        self._mix()

    @property
    def outputs(self) -> Tensor:
        return self._streams.values.flatten(1)

    def _kept(self) -> Normed:
        return self.normed

    def _advance(self) -> Normed:
        assert self._streams.result is not None
        self.normed = Normed(self._streams.result, self.normed.norm, adapter=self.normed.adapter)
        return self.normed

    def _sum(self) -> None:
        all_reduce(self.normed.values, self._rank)
        self._mix()

    def _mix(self) -> None:
        mixer = self._mixers.pop()
        values = torch.empty_like(self._last) if self._mixers else self._last
        self.normed = Normed(values, next(self._norms), adapter=self.normed.adapter)
        self._streams = self._ops.mix_streams(self._streams, mixer, self.normed)


def _load_mixer(config: Config, weights: Weights, stem: str, sizes: list[int]) -> Mixer:
    """Its scores are in runs of those sizes, each with one scale."""
    whole = weights.tensor(f"{stem}fn", sum(sizes), config.hc_mult * config.hidden_size)
    scales = weights.tensor(f"{stem}scale", len(sizes))
    return Mixer(
        as_terms(whole, weights.dtype),
        torch.cat([scale.expand(size) for scale, size in zip(scales, sizes, strict=True)]),
        weights.tensor(f"{stem}base", sum(sizes)),
        config.rms_norm_eps,
        config.hc_eps,
        config.hc_sinkhorn_iters,
    )
