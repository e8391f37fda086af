"""DeepSeek-V3.2 and GLM-5: sparse latent attention, and experts after a few dense layers."""

from baton.errors import SetupError
from baton.kernels.interface import Norm
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.layer import Layer
from baton.layers.mla import LatentConfig
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import rotation_table, yarn_score_gain
from baton.layers.routing import sigmoid_routing
from baton.layers.sparse import IndexedAttention, IndexerConfig, SparseAttention
from baton.loading.config import Config, require
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body

# Published configs have these keys, and `transformers` reads none: it has just this one way.
FIXED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "mlp_bias": False,
    "rope_interleave": True,
}


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    glm = hasattr(type(config), "indexer_types")  # its layers may share an indexer
    for key, value in (FIXED | {"indexer_rope_interleave": glm}).items():
        require(config, key, value, None)
    norms = NormConfig(config.hidden_size, config.rms_norm_eps)
    latent = LatentConfig.read(config, score_gain=yarn_score_gain(config))
    if config.index_topk < 1:
        raise SetupError(f"With index_topk={config.index_topk}, a token would attend to nothing.")
    sizes = config.index_n_heads, config.index_head_dim, config.index_topk, source.max_model_len
    indexer = IndexerConfig(*sizes, interleaved=glm)
    rotation = rotation_table(config, latent.shared_dim, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth in range(config.num_hidden_layers):
        block = weights.at(f"layers.{depth}")
        norm, own = norms.load(block, "input_layernorm"), block.at("self_attn")
        if not glm or _has_indexer(config, depth):
            layers.append(IndexedAttention(latent, indexer, own, norm, rotation))
        else:
            layers.append(SparseAttention(latent, indexer, own, norm, rotation))
            own.at("indexer").leave_out()
        norm = norms.load(block, "post_attention_layernorm")
        layers.append(_feed_forward(config, block.at("mlp"), norm, depth))
    # The draft head is stored as further layers.
    for nth in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        weights.at(f"layers.{config.num_hidden_layers + nth}").leave_out()
    return Body(layers, norms.load(weights, "norm"), rotation)


def _has_indexer(config: Config, depth: int) -> bool:
    kind = config.indexer_types[depth : depth + 1]
    if kind != ["full"] and (kind != ["shared"] or not depth):
        raise SetupError(
            f'indexer_types must begin with "full", and give each layer "full" or "shared", but '
            f"layer {depth} has {kind}: use the config that came with these weights."
        )
    return bool(kind == ["full"])


def _feed_forward(config: Config, weights: Weights, norm: Norm, depth: int) -> Layer:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    if config.mlp_layer_types[depth] != "sparse":
        return MLP(MLPConfig(hidden, config.intermediate_size), weights, norm)
    experts = ExpertsConfig(
        routed=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        expert=MLPConfig(hidden, inner),
        routing=sigmoid_routing(config),
        shared=MLPConfig(hidden, inner * config.n_shared_experts)
        if config.n_shared_experts
        else None,
    )
    return Experts(experts, weights, norm, weights.at("shared_experts"))
