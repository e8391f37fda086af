"""What every family is: an embedding, layers on a residual stream, and a head."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Residual
from baton.loading.source import ModelSource
from baton.models.layers import Attention, DeltaNet, Layer, Mamba2, SwiGLU, Views
from baton.models.shards import shard
from baton.models.vision import VisionTower
from baton.models.weights import Weights


class Decoder:
    """A family's subclass reads its own config and tensor names, calls `add`, and sets `norm`."""

    norm: Tensor
    rotation: Tensor  # the one table of all its attention layers
    vision: VisionTower | None = None

    def __init__(self, source: ModelSource, weights: Weights, prefix: str) -> None:
        config = source.text_config
        _refuse_variants(config)
        self.eps: float = config.get("rms_norm_eps", 1e-6)
        self.rank = weights.rank
        self.layers: list[Layer] = []
        self._layout = CacheLayout(())
        shape = (config["vocab_size"], config["hidden_size"])
        if not self.rank.leads:  # only the first rank embeds and samples
            nothing = torch.empty((0, shape[1]), dtype=weights.dtype, device=weights.device)
            self.embedding = self.head = nothing
            return
        self.embedding = weights.matrix(f"{prefix}.embed_tokens.weight", *shape)
        tied = source.config.get("tie_word_embeddings", config.get("tie_word_embeddings", False))
        self.head = self.embedding if tied else weights.matrix("lm_head.weight", *shape)

    def add(self, layer: Layer) -> None:
        """Append a whole layer, of which this rank keeps only its share."""
        dtype = str(self.embedding.dtype).removeprefix("torch.")
        if isinstance(layer, Attention):
            self._layout = replace(self._layout, paged=layer.paged(layer.index + 1, dtype))
            self.rotation = layer.spec.rotation
        elif isinstance(layer, DeltaNet | Mamba2):
            slot, journal = (kind(layer.index + 1, dtype) for kind in (layer.slot, layer.journal))
            self._layout = replace(self._layout, slot=slot, journal=journal)
        self.layers.append(shard(layer, self.rank) if self.rank.degree > 1 else layer)

    @property
    def layout(self) -> CacheLayout:
        """Of the whole model, at any degree."""
        if not self._layout.paged:
            raise SetupError("The model has no attention layer, and Baton needs at least one.")
        return self._layout

    def add_spare_rows(self, count: int) -> tuple[Tensor, Tensor]:
        """Lengthen the embedding and rotary tables, once, and return the new rows.

        A step's images are written there, so that the step itself is like any other.
        """
        vocab, positions = len(self.embedding), len(self.rotation)
        self._table = self.embedding
        if self.vision:
            tied, self._table = self.head is self.embedding, F.pad(self.embedding, (0, 0, 0, count))
            self.embedding = self._table[:vocab]
            self.head = self.embedding if tied else self.head
        self.rotation.resize_(positions + count, self.rotation.shape[1])
        return self._table[vocab:], self.rotation[positions:]

    def embed(self, batch: Batch, newest: Tensor, residual: Tensor, ops: Kernels) -> None:
        ops.embed(self._table, newest, batch, residual)

    def forward(self, batch: Batch, residual: Tensor, views: Views, ops: Kernels) -> None:
        """Take `residual`, [tokens, hidden], from the embeddings to the last layer's result."""
        stream = Residual(residual)
        for layer in self.layers:
            layer(stream, batch, views, ops)

    def logits(self, residual: Tensor, rows: Tensor, out: Tensor, ops: Kernels) -> None:
        ops.logits(residual, rows, self.norm, self.head, self.eps, out)

    def settle(self, journals: Tensor, views: Views, ops: Kernels) -> None:
        ops.settle_delta_net(DeltaNet.memory(views, slice(None)), journals)


def load_swiglu(config: dict[str, Any], weights: Weights, name: str, norm: Tensor) -> SwiGLU:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    gate, up = (
        weights.exact(f"{name}.{part}_proj.weight", inner, hidden) for part in ("gate", "up")
    )
    down = weights.matrix(f"{name}.down_proj.weight", hidden, inner)
    return SwiGLU(weights.fuse(norm, gate, up), down, config.get("rms_norm_eps", 1e-6))


def _refuse_variants(config: dict[str, Any]) -> None:
    for field, supported in (
        ("hidden_act", "silu"),
        ("attention_bias", False),
        ("mlp_bias", False),
        ("mamba_proj_bias", False),
    ):
        if config.get(field, supported) != supported:
            raise SetupError(f"A model with {field}={config[field]} is not supported.")
