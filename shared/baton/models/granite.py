"""Granite 4.0-H: Bamba's kinds of layer, with four multipliers and, in some sizes, experts."""

from dataclasses import replace

from baton.kernels.interface import Norm
from baton.layers.attention import Attention, AttentionConfig
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.layer import Layer
from baton.layers.mamba2 import Mamba2
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import no_rotation, rotation_table
from baton.loading.config import Config, layer_types
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.bamba import mamba_config
from baton.models.model import Body


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    norms, mamba = NormConfig(config.hidden_size, config.rms_norm_eps), mamba_config(config)
    attention = AttentionConfig.read(config, score_scale=config.attention_multiplier)
    rotation = no_rotation(source.max_model_len, weights.device)
    if config.position_embedding_type == "rope":
        rotation = rotation_table(config, attention.head_dim, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth, kind in enumerate(layer_types(config)):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        if kind == "full_attention":
            layers.append(Attention(attention, block.at("self_attn"), norm, rotation))
        else:
            layers.append(Mamba2(mamba, block.at("mamba"), norm))
        layers.append(_feed_forward(config, block, norms.load(block, "post_attention_layernorm")))
    norm = norms.load(weights, "norm")
    norm = replace(norm, weight=norm.weight / config.logits_scaling)
    scales = float(config.embedding_multiplier), float(config.residual_multiplier)
    return Body(layers, norm, rotation, *scales)


def _feed_forward(config: Config, block: Weights, norm: Norm) -> Layer:
    hidden, wide = config.hidden_size, config.shared_intermediate_size
    shared = MLPConfig(hidden, wide, gate_up=("input_linear",), down="output_linear")
    if not config.num_local_experts:
        return MLP(shared, block.at("shared_mlp"), norm)
    weights, expert = block.at("block_sparse_moe"), MLPConfig(hidden, config.intermediate_size)
    experts = ExpertsConfig(
        config.num_local_experts, config.num_experts_per_tok, expert, router="router", shared=shared
    )
    # Those are the names that `transformers` has in memory. These are the published ones.
    if "router.layer.weight" in weights:
        experts = replace(experts, router="router.layer", stacked=("input_linear", "output_linear"))
    return Experts(experts, weights, norm, block.at("shared_mlp"))
