"""What every family is: an embedding, layers on a residual stream, and a head."""

from typing import Any

from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Residual
from baton.models.layers import Attention, DeltaNet, Layer, Mamba2, SwiGLU, Views
from baton.models.source import ModelSource
from baton.models.vision import VisionTower
from baton.models.weights import Weights


class Decoder:
    """A family's subclass reads its own config and tensor names, and fills `layers` and `norm`."""

    norm: Tensor
    vision: VisionTower | None = None

    def __init__(self, source: ModelSource, weights: Weights, prefix: str) -> None:
        config = source.text_config
        _refuse_variants(config)
        self.eps: float = config.get("rms_norm_eps", 1e-6)
        self.layers: list[Layer] = []
        shape = (config["vocab_size"], config["hidden_size"])
        self.embedding = weights.matrix(f"{prefix}.embed_tokens.weight", *shape)
        tied = source.config.get("tie_word_embeddings", config.get("tie_word_embeddings", False))
        self.head = self.embedding if tied else weights.matrix("lm_head.weight", *shape)

    @property
    def layout(self) -> CacheLayout:
        dtype = str(self.embedding.dtype).removeprefix("torch.")
        attention = [layer for layer in self.layers if isinstance(layer, Attention)]
        recurrent = [layer for layer in self.layers if isinstance(layer, DeltaNet | Mamba2)]
        if not attention:
            raise SetupError("The model has no attention layer, and Baton needs at least one.")
        return CacheLayout(
            attention[0].paged(len(attention), dtype),
            recurrent[0].slot(len(recurrent), dtype) if recurrent else (),
            recurrent[0].journal(len(recurrent), dtype) if recurrent else (),
        )

    def forward(
        self, batch: Batch, newest: Tensor, residual: Tensor, views: Views, ops: Kernels
    ) -> None:
        """Fill `residual`, [tokens, hidden], with the stream after the last layer."""
        ops.embed(self.embedding, newest, batch, residual)
        if batch.pictured:
            residual.index_copy_(0, *batch.pictured)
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
