"""DeepSeek-V4: attention over a window and compressed entries, and experts, on four streams."""

import torch
from torch import Tensor

from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.layer import Layer
from baton.layers.linear import Linear
from baton.layers.mlp import MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import rotation_table
from baton.layers.routing import softplus_routing
from baton.layers.streams import HyperConnections
from baton.layers.window import WINDOW_ONLY, WindowAttention, WindowConfig
from baton.loading.config import Config, require
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.draft_head import DraftHead, Join
from baton.models.model import Body


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    # `transformers` has one shared expert whatever the first says.
    require(config, "n_shared_experts", 1)
    require(config, "mlp_bias", False, None)
    sizes = config.qk_rope_head_dim, source.max_model_len, weights.device
    # Layers with a compressor turn by other angles, which are the table's second half.
    rotation = torch.cat([rotation_table(config, *sizes, label) for label in ("main", "compress")])
    plain, compressing = rotation.chunk(2)

    blocks = [weights.at(f"layers.{depth}") for depth in range(config.num_hidden_layers)]
    layers: list[Layer] = []
    for block, kind, routing in zip(
        blocks, config.layer_types, config.mlp_layer_types, strict=True
    ):
        own = plain if kind == WINDOW_ONLY else compressing
        layers += _block(config, block, kind, routing, own)
    norm = NormConfig(config.hidden_size, config.rms_norm_eps).load(weights, "norm")
    return Body(layers, norm, rotation, connections=HyperConnections(config, blocks, weights))


def build_head(config: Config, weights: Weights, rotation: Tensor) -> DraftHead:
    """One block with only a window, which reads all the model's streams and has its own."""
    own, hidden = weights.at("0"), config.hidden_size
    norms = NormConfig(hidden, config.rms_norm_eps)
    for copy in "emb", "embed", "head":  # of the model's two ends, which some exports add
        own.at(copy).leave_out()
    join = Join(
        own,
        [norms.load(own, name) for name in ("enorm", "hnorm")],
        [Linear.whole(own, name, hidden, hidden) for name in ("e_proj", "h_proj")],
        config.hc_mult,
    )
    block = _block(config, own, WINDOW_ONLY, "moe", rotation.chunk(2)[0])
    connections = HyperConnections(config, [own], own)
    return DraftHead(join, *block, norms.load(own, "norm"), connections, weights.rank)


def _block(
    config: Config, weights: Weights, kind: str, routing: str, rotation: Tensor
) -> tuple[WindowAttention, Experts]:
    norms = NormConfig(config.hidden_size, config.rms_norm_eps)
    first, second = (norms.load(weights, f"{at}_layernorm") for at in ("input", "post_attention"))
    mlp = MLPConfig(config.hidden_size, config.moe_intermediate_size, limit=config.swiglu_limit)
    experts = ExpertsConfig(
        routed=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        expert=mlp,
        routing=softplus_routing(config),
        shared=mlp,
        hashed_vocab=config.vocab_size if routing == "hash_moe" else 0,
    )
    return (
        WindowAttention(WindowConfig.read(config), kind, weights.at("self_attn"), first, rotation),
        Experts(experts, weights.at("mlp"), second, weights.at("mlp.shared_experts")),
    )
