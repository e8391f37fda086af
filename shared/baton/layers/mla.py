"""Latent attention (MLA): a token keeps one latent in the pages, for all heads' keys and values.

Ranks divide the heads, and each that has any keeps the whole latent.
"""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from baton.cache.layout import CacheLayout, CacheTensor
from baton.kernels.batch import Batch, LongChunk
from baton.kernels.interface import Kernels, Norm, Normed
from baton.kernels.latent import EXPANDED_AT_ONCE, Chosen, Latents, LatentSpec
from baton.layers.layer import Cache, Layer
from baton.layers.linear import Linear, Projection
from baton.layers.norm import NormConfig
from baton.layers.residual import Residual
from baton.loading.config import Config, require
from baton.loading.weights import Weights
from baton.parallel.rank import Part, grouped

INNER_EPS = 1e-6  # of the norms inside the layer, whatever rms_norm_eps is, as in `transformers`
EXPANDING_TOKENS = 192  # a chunk of so many repays making keys and values of its context


@dataclass(frozen=True)
class LatentConfig:
    hidden: int
    heads: int
    latent: int
    key_dim: int  # of the key that is made for a head
    shared_dim: int  # of the further key that all heads share, which is all that RoPE turns
    value_dim: int
    query_rank: int | None  # the queries may be made from a latent of their own
    score_gain: float = 1.0  # beyond the usual 1 / sqrt(a query's width)

    @classmethod
    def read(cls, config: Config, **more: Any) -> Self:
        """From the keys that all families share."""
        require(config, "attention_bias", False, None)
        widths = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        sizes = config.hidden_size, config.num_attention_heads, config.kv_lora_rank, *widths
        return cls(*sizes, config.q_lora_rank, **more)

    def per_head(self, width: int) -> Part:
        return self._parts[0].of_width(width)

    def whole(self, width: int) -> Part:
        return self._parts[1].of_width(width)

    @property
    def _parts(self) -> tuple[Part, Part]:
        return grouped(Part(self.heads, self.value_dim), Part(1))

    def paged(self, name: str, width: int, weights: Weights) -> CacheTensor:
        dtype = "float8_e4m3fn" if weights.fp8_pages else weights.dtype_name
        return CacheTensor(name, dtype, 1, (width,), parts=(self.whole(width),))


class LatentAttention(Layer):
    scratch_bytes = 2 * EXPANDED_AT_ONCE

    def __init__(
        self, config: LatentConfig, weights: Weights, norm: Norm, rotation: Tensor | None = None
    ) -> None:
        self.norm = norm
        self.config = config
        self.spec = _spec(config, weights, rotation)
        inputs, queries = self._projections()
        self._lift: tuple[Norm, Linear] | None = None  # from the queries' latent
        if rank := config.query_rank:
            query_norm = NormConfig(rank, INNER_EPS).load(weights, "q_a_layernorm")
            self._lift = query_norm, Linear.by_outputs(weights, queries, rank)
            queries = [Projection.whole("q_a_proj", config.whole(rank))]
        self.project = Linear.by_outputs(weights, queries + inputs, config.hidden)
        values = config.per_head(config.value_dim)
        self.output = Linear.by_inputs(weights, "o_proj", config.hidden, values)
        self.linears = [self.project, *(self._lift or ())[1:], self.output]
        widths = {"latent": config.latent, "shared_keys": config.shared_dim}
        self.layout = CacheLayout(tuple(config.paged(*each, weights) for each in widths.items()))

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        config, x = self.config, self.project.project(stream.normed, ops)
        width = len(self.spec.up) * (config.key_dim + config.shared_dim)
        q, x = x.tensor_split([config.query_rank or width], dim=1)
        if self._lift:
            norm, lift = self._lift
            q = lift.project(Normed(q, norm, adapter=stream.normed.adapter), ops)
        (q, more_q), (x, more_x) = (
            q.tensor_split([width], dim=1),
            x.tensor_split([config.latent + config.shared_dim], dim=1),
        )
        chosen = self._choose(more_q, more_x, batch, cache, ops)
        pages = Latents(cache["latent"], cache["shared_keys"])
        found = ops.latent_attention(q, x, self.spec, pages, batch, chosen)
        stream.add_linear(found, self.output)

    def leaves_graph(self, chunk: LongChunk) -> bool:
        """A graph has no room for a context's keys and values, so it absorbs at thrice the cost."""
        return chunk.length >= EXPANDING_TOKENS

    def weight_bytes(self) -> int:
        return super().weight_bytes() + self.spec.up.nbytes

    def _projections(self) -> tuple[list[Projection], list[Projection]]:
        """Those of the layer's input, and those that make queries."""
        config = self.config
        latent = config.whole(config.latent + config.shared_dim)
        queries = config.per_head(config.key_dim + config.shared_dim)
        return (
            [Projection.whole("kv_a_proj_with_mqa", latent)],
            [Projection.whole("q_b_proj" if config.query_rank else "q_proj", queries)],
        )

    def _choose(
        self, q: Tensor, x: Tensor, batch: Batch, cache: Cache, ops: Kernels
    ) -> Chosen | None:
        """What each token attends to, if not to all. `q` and `x` are of any further projections."""
        return None


def _spec(config: LatentConfig, weights: Weights, rotation: Tensor | None) -> LatentSpec:
    """Absorbing reads kv_b_proj across its rows and blocks, so it is held as plain numbers."""
    both = config.per_head(config.key_dim + config.value_dim)
    shape, rows = (both.size, config.latent), weights.rank.spans([both])
    up = weights.unrounded().matrix("kv_b_proj", shape, rows).widened(weights.dtype).contiguous()
    spec = LatentSpec(
        up.view(weights.rank.count(both), both.width, config.latent),
        config.key_dim,
        weights.tensor("kv_a_layernorm.weight", config.latent),
        INNER_EPS,
        config.score_gain * (config.key_dim + config.shared_dim) ** -0.5,
        rotation,
    )
    if weights.fp8_pages:
        spec.page_scale = weights.scalar("k_scale", "kv_a_proj_with_mqa.k_scale", "kv_scale") or 1.0
    return spec
