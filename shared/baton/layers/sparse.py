"""Sparse latent attention: an indexer scores all earlier tokens, and only the best are attended to.

The indexer's keys are one more paged tensor. Every rank with heads runs the whole indexer, which
spares the ranks a sum over each token's scores.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.batch import Batch, LongChunk
from baton.kernels.interface import Kernels, Norm
from baton.kernels.latent import SCORES_AT_ONCE, Chosen, IndexSpec
from baton.layers.layer import Cache
from baton.layers.linear import Projection
from baton.layers.mla import INNER_EPS, LatentAttention, LatentConfig
from baton.loading.weights import Weights


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    dim: int
    most: int  # tokens that it chooses
    longest: int  # the most tokens in a sequence
    interleaved: bool  # as in IndexSpec


class SparseAttention(LatentAttention):
    """It attends to what the last indexer chose, which may be an earlier layer's."""

    def __init__(
        self,
        config: LatentConfig,
        indexer: IndexerConfig,
        weights: Weights,
        norm: Norm,
        rotation: Tensor | None = None,
    ) -> None:
        self._indexer = indexer
        super().__init__(config, weights, norm, rotation)
        self.most_read = {tensor.name: indexer.most for tensor in self.layout.paged}

    def leaves_graph(self, chunk: LongChunk) -> bool:
        return False

    def _choose(self, q: Tensor, x: Tensor, batch: Batch, cache: Cache, ops: Kernels) -> Chosen:
        assert batch.chosen
        return batch.chosen


class IndexedAttention(SparseAttention):
    scratch_bytes = 4 * SCORES_AT_ONCE

    def __init__(
        self,
        config: LatentConfig,
        indexer: IndexerConfig,
        weights: Weights,
        norm: Norm,
        rotation: Tensor | None = None,
    ) -> None:
        super().__init__(config, indexer, weights, norm, rotation)
        key_norm = [
            weights.tensor(f"indexer.k_norm.{end}", indexer.dim) for end in ("weight", "bias")
        ]
        sizes = indexer.most, indexer.longest
        self.index = IndexSpec(
            *sizes, torch.stack(key_norm), INNER_EPS, rotation, indexer.interleaved
        )
        keys = config.paged("index_keys", indexer.dim, weights)
        self.layout = replace(self.layout, paged=(*self.layout.paged, keys))

    def _projections(self) -> tuple[list[Projection], list[Projection]]:
        (inputs, queries), whole, indexer = super()._projections(), self.config.whole, self._indexer
        key = Projection.whole("indexer.wk", whole(indexer.dim))
        shares = Projection.whole("indexer.weights_proj", whole(indexer.heads))
        asking = Projection.whole("indexer.wq_b", whole(indexer.heads * indexer.dim))
        return [*inputs, key, replace(shares, unrounded=True)], [*queries, asking]

    def _choose(self, q: Tensor, x: Tensor, batch: Batch, cache: Cache, ops: Kernels) -> Chosen:
        batch.chosen = ops.index(q, x, self.index, cache["index_keys"], batch)
        return batch.chosen
