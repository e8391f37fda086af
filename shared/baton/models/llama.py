"""Llama: grouped-query attention in every layer, so its slot is empty."""

from baton.layers.attention import Attention, AttentionConfig
from baton.layers.layer import Layer
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import rotation_table
from baton.loading.config import Config
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    norms = NormConfig(config.hidden_size, config.rms_norm_eps)
    attention = AttentionConfig.read(config)
    mlp = MLPConfig(config.hidden_size, config.intermediate_size, config.mlp_bias)
    rotation = rotation_table(config, attention.head_dim, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth in range(config.num_hidden_layers):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        layers.append(Attention(attention, block.at("self_attn"), norm, rotation))
        layers.append(MLP(mlp, block.at("mlp"), norms.load(block, "post_attention_layernorm")))
    return Body(layers, norms.load(weights, "norm"), rotation)
