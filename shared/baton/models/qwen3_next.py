"""Qwen3-Next: three gated DeltaNet layers to each gated attention layer."""

from collections.abc import Callable

from torch import Tensor

from baton.layers.attention import Attention, AttentionConfig
from baton.layers.delta_net import DeltaNet, DeltaNetConfig
from baton.layers.layer import Layer
from baton.layers.linear import Linear, Projection
from baton.layers.norm import NormConfig
from baton.layers.residual import Connections
from baton.layers.rope import partial_dim, rotation_table
from baton.loading.config import Config, layer_types
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.draft_head import DraftHead, Join
from baton.models.model import Body
from baton.models.qwen3 import feed_forward
from baton.parallel.rank import Part


def _inputs(delta: DeltaNetConfig) -> list[Projection]:
    """Both matrices have the rows of one key head, and of its value heads, together."""
    groups = delta.keys.heads
    return [
        *Projection.split("in_proj_qkvz", *delta.channels, delta.values, groups=groups),
        *Projection.split("in_proj_ba", delta.gates, delta.gates, groups=groups),
    ]


def build(
    config: Config,
    weights: Weights,
    source: ModelSource,
    inputs: Callable[[DeltaNetConfig], list[Projection]] = _inputs,
) -> Body:
    norms, attention = _configs(config)
    delta = DeltaNetConfig(
        config.hidden_size,
        keys=Part(config.linear_num_key_heads, config.linear_key_head_dim),
        values=Part(config.linear_num_value_heads, config.linear_value_head_dim),
        conv_width=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
    )
    turning = partial_dim(config, attention.head_dim)
    rotation = rotation_table(config, turning, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth, kind in enumerate(layer_types(config)):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        if kind == "full_attention":
            layers.append(Attention(attention, block.at("self_attn"), norm, rotation))
        else:
            layers.append(DeltaNet(delta, block.at("linear_attn"), norm, inputs(delta)))
        norm = norms.load(block, "post_attention_layernorm")
        layers.append(feed_forward(config, block.at("mlp"), norm, depth))
    return Body(layers, norms.load(weights, "norm"), rotation)


def build_head(config: Config, weights: Weights, rotation: Tensor) -> DraftHead:
    """Its block is like the model's last."""
    (norms, attention), block = _configs(config), weights.at("layers.0")
    first, second = (norms.load(block, f"{name}_layernorm") for name in ("input", "post_attention"))
    size, plain = norms.size, weights.unrounded()
    halves = range(size), range(size, 2 * size)
    join = Join(
        weights,
        [norms.load(weights, f"pre_fc_norm_{name}") for name in ("embedding", "hidden")],
        [Linear([plain.matrix("fc", (size, 2 * size), columns=half)]) for half in halves],
    )
    return DraftHead(
        join,
        Attention(attention, block.at("self_attn"), first, rotation),
        feed_forward(config, block.at("mlp"), second, config.num_hidden_layers - 1),
        norms.load(weights, "norm"),
        Connections(),
        weights.rank,
    )


def _configs(config: Config) -> tuple[NormConfig, AttentionConfig]:
    norms = NormConfig(config.hidden_size, config.rms_norm_eps, zero_centered=True)
    return norms, AttentionConfig.read(config, gated=True, qk_norm=norms)
