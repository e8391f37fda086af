"""Qwen3, dense or with experts: Llama's layers, with a norm on each head's query and key."""

from baton.kernels.interface import Norm
from baton.kernels.mlp import Routing
from baton.layers.attention import Attention, AttentionConfig
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.layer import Layer
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import rotation_table
from baton.loading.config import Config, require
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    require(config, "sliding_window", None)
    norms = NormConfig(config.hidden_size, config.rms_norm_eps)
    attention = AttentionConfig.read(config, qk_norm=norms)
    rotation = rotation_table(config, attention.head_dim, source.max_model_len, weights.device)

    layers: list[Layer] = []
    for depth in range(config.num_hidden_layers):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        layers.append(Attention(attention, block.at("self_attn"), norm, rotation))
        norm = norms.load(block, "post_attention_layernorm")
        layers.append(feed_forward(config, block.at("mlp"), norm, depth))
    return Body(layers, norms.load(weights, "norm"), rotation)


def feed_forward(config: Config, weights: Weights, norm: Norm, depth: int) -> Layer:
    """Of every Qwen from this one on. Each config class has only the keys that its model uses."""
    keys, hidden = type(config), config.hidden_size
    sparse = hasattr(keys, "moe_intermediate_size") and config.num_experts > 0
    if sparse and hasattr(keys, "decoder_sparse_step"):
        sparse = (
            depth not in config.mlp_only_layers and not (depth + 1) % config.decoder_sparse_step
        )
    if not sparse:
        return MLP(MLPConfig(hidden, config.intermediate_size), weights, norm)
    shares = hasattr(keys, "shared_expert_intermediate_size")
    experts = ExpertsConfig(
        routed=config.num_experts,
        per_token=config.num_experts_per_tok,
        expert=MLPConfig(hidden, config.moe_intermediate_size),
        routing=Routing(renormalize=not hasattr(keys, "norm_topk_prob") or config.norm_topk_prob),
        shared=MLPConfig(hidden, config.shared_expert_intermediate_size) if shares else None,
        shared_gate="shared_expert_gate" if shares else None,
    )
    return Experts(experts, weights, norm, weights.at("shared_expert"))
