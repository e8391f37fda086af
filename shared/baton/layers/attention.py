"""Grouped-query attention, which keeps its keys and values in pages. Ranks divide its heads."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from baton.cache.layout import CacheLayout, CacheTensor
from baton.kernels.batch import Batch
from baton.kernels.interface import AttentionSpec, Kernels, Norm, Normed
from baton.layers.layer import Cache, Layer
from baton.layers.linear import Linear, Projection
from baton.layers.norm import NormConfig
from baton.layers.residual import Residual
from baton.loading.config import Config
from baton.loading.weights import Weights
from baton.parallel.rank import Part, grouped


@dataclass(frozen=True)
class AttentionConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    bias: bool = False
    gated: bool = False  # each head of q_proj is followed by the rows of its output's gate
    qk_norm: NormConfig | None = None  # of the kind to apply to each head's query and key
    score_scale: float | None = None  # in place of 1 / sqrt(head_dim)

    @classmethod
    def read(cls, config: Config, **more: Any) -> Self:
        """From the keys that all families share."""
        hidden, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = config.num_key_value_heads
        return cls(hidden, heads, kv_heads, head_dim, config.attention_bias, **more)


class Attention(Layer):
    def __init__(
        self, config: AttentionConfig, weights: Weights, norm: Norm, rotation: Tensor
    ) -> None:
        self.norm = norm
        rank, dim = weights.rank, config.head_dim
        queries, keys = grouped(Part(config.heads, dim), Part(config.kv_heads, dim))
        heads, kv_heads = rank.count(queries), rank.count(keys)
        self.spec = AttentionSpec(heads, kv_heads, dim, config.gated, rotation, None, None, 0.0)
        if config.qk_norm:
            of_head = replace(config.qk_norm, size=dim)
            self.spec.q_norm = of_head.load(weights, "q_norm").weight
            self.spec.k_norm = of_head.load(weights, "k_norm").weight
            self.spec.eps = of_head.eps
        if config.score_scale is not None:
            self.spec.query_scale = config.score_scale * dim**0.5

        q, *gate = (
            Projection.split("q_proj", queries, queries, groups=config.heads)
            if config.gated
            else Projection.split("q_proj", queries)
        )
        k, v = Projection.whole("k_proj", keys), Projection.whole("v_proj", keys)
        self.project = Linear.by_outputs(weights, [q, k, v, *gate], config.hidden, config.bias)
        self.output = Linear.by_inputs(weights, "o_proj", config.hidden, queries, config.bias)
        self.linears = self.project, self.output
        if weights.fp8_pages:
            self.spec.key_scale = weights.scalar("k_scale", "k_proj.k_scale", "kv_scale") or 1.0
            self.spec.value_scale = weights.scalar("v_scale", "v_proj.v_scale", "kv_scale") or 1.0
        dtype = "float8_e4m3fn" if weights.fp8_pages else weights.dtype_name
        self.layout = attention_layout(keys, dtype)

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        x = self.project.project(stream.normed, ops)
        found = ops.attention(x, self.spec, cache["keys"], cache["values"], batch)
        stream.add_linear(found, self.output)

    def store(self, x: Normed, batch: Batch, cache: Cache, ops: Kernels) -> None:
        """Only keep the tokens' keys and values."""
        if self.idle:
            return
        projected = self.project.project(x, ops)
        ops.rotate_and_store(projected, self.spec, cache["keys"], cache["values"], batch)


def attention_layout(heads: Part, dtype: str) -> CacheLayout:
    keys = CacheTensor("keys", dtype, 1, (heads.heads, heads.width), parts=(heads.of_width(1),))
    return CacheLayout(paged=(keys, replace(keys, name="values")))
