"""Kimi Linear: three KDA layers to each layer of latent attention, with no RoPE, and experts."""

from baton.errors import SetupError
from baton.kernels.interface import Norm
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.kda import KDA, KDAConfig
from baton.layers.layer import Layer
from baton.layers.mla import LatentAttention, LatentConfig
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import no_rotation
from baton.layers.routing import sigmoid_routing
from baton.loading.config import Config, layer_types, require
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body
from baton.parallel.rank import Part

_KDA_KEYS = {"full_attn_layers", "kda_layers", "head_dim", "num_heads", "short_conv_kernel_size"}


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    # `transformers` ignores these, but the code that comes with the weights does not.
    require(config, "mla_use_nope", True, None)
    require(config, "moe_router_activation_func", "sigmoid", None)
    require(config, "moe_layer_freq", 1, None)
    if unknown := getattr(config, "linear_attn_config", {}).keys() - _KDA_KEYS:
        raise SetupError(f"A model with {min(unknown)} in linear_attn_config is not supported.")
    norms, latent = NormConfig(config.hidden_size, config.rms_norm_eps), LatentConfig.read(config)
    heads = Part(config.linear_num_heads, config.linear_head_dim)
    kda = KDAConfig(config.hidden_size, heads, config.linear_conv_kernel_dim, config.rms_norm_eps)

    layers: list[Layer] = []
    for depth, kind in enumerate(layer_types(config)):
        block = weights.at(f"layers.{depth}")
        norm = norms.load(block, "input_layernorm")
        if kind == "full_attention":
            layers.append(LatentAttention(latent, block.at("self_attn"), norm))
        else:
            layers.append(KDA(kda, block.at("self_attn"), norm))
        feed_forward = _experts if config.mlp_layer_types[depth] == "sparse" else _dense
        layers.append(feed_forward(config, block, norms.load(block, "post_attention_layernorm")))
    rotation = no_rotation(source.max_model_len, weights.device)
    return Body(layers, norms.load(weights, "norm"), rotation)


def _dense(config: Config, block: Weights, norm: Norm) -> Layer:
    """`save_pretrained` gives it the experts' name."""
    name = "block_sparse_moe" if block.has_matrix("block_sparse_moe.down_proj") else "mlp"
    return MLP(MLPConfig(config.hidden_size, config.intermediate_size), block.at(name), norm)


def _experts(config: Config, block: Weights, norm: Norm) -> Layer:
    """In memory, `transformers` gives them the dense layer's name."""
    weights = block.at("mlp" if block.has_matrix("mlp.gate") else "block_sparse_moe")
    hidden, inner, shared = (
        config.hidden_size,
        config.moe_intermediate_size,
        config.n_shared_experts,
    )
    experts = ExpertsConfig(
        config.num_local_experts,
        config.num_experts_per_tok,
        MLPConfig(hidden, inner, gate_up=("w1", "w3"), down="w2"),
        routing=sigmoid_routing(config),
        shared=MLPConfig(hidden, inner * shared) if shared else None,
    )
    return Experts(experts, weights, norm, weights.at("shared_experts"))
