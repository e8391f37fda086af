"""Bamba: Mamba-2 in most layers, and Llama's attention in a few."""

from baton.layers.attention import Attention, AttentionConfig
from baton.layers.layer import Layer
from baton.layers.mamba2 import Mamba2, Mamba2Config
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import partial_dim, rotation_table
from baton.loading.config import Config
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body
from baton.parallel.rank import Part


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    norms = NormConfig(config.hidden_size, config.rms_norm_eps)
    attention, mamba = AttentionConfig.read(config), mamba_config(config)
    mlp = MLPConfig(config.hidden_size, config.intermediate_size, config.mlp_bias)
    turning = partial_dim(config, attention.head_dim)
    rotation = rotation_table(config, turning, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth in range(config.num_hidden_layers):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        if depth in (config.attn_layer_indices or ()):
            layers.append(Attention(attention, block.at("self_attn"), norm, rotation))
        else:
            layers.append(Mamba2(mamba, block.at("mamba"), norm))
        layers.append(MLP(mlp, block.at("feed_forward"), norms.load(block, "pre_ff_layernorm")))
    return Body(layers, norms.load(weights, "final_layernorm"), rotation)


def mamba_config(config: Config) -> Mamba2Config:
    return Mamba2Config(
        config.hidden_size,
        inner=Part(config.mamba_n_heads, config.mamba_d_head),
        groups=Part(config.mamba_n_groups, config.mamba_d_state),
        conv_width=config.mamba_d_conv,
        eps=config.rms_norm_eps,
        dt_limit=config.time_step_limit,
        conv_bias=config.mamba_conv_bias,
        bias=config.mamba_proj_bias,
    )
