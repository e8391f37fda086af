"""Nemotron-H and Nemotron 3. A layer is one mixer: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from baton.errors import SetupError
from baton.layers.attention import Attention, AttentionConfig
from baton.layers.experts import Experts, ExpertsConfig
from baton.layers.layer import Layer
from baton.layers.mamba2 import Mamba2, Mamba2Config
from baton.layers.mlp import MLP, MLPConfig
from baton.layers.norm import NormConfig
from baton.layers.rope import no_rotation
from baton.layers.routing import sigmoid_routing
from baton.loading.config import Config, require
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models.model import Body
from baton.parallel.rank import Part


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    require(config, "mlp_hidden_act", "relu2")
    require(config, "mamba_hidden_act", "silu", "swish")
    require(config, "sliding_window", None)
    require(config, "attention_bias", False)  # `transformers` would leave it out
    hidden, eps = config.hidden_size, config.layer_norm_epsilon
    norms, attention = NormConfig(hidden, eps), AttentionConfig.read(config)
    mamba = Mamba2Config(
        hidden,
        inner=Part(config.mamba_num_heads, config.mamba_head_dim),
        groups=Part(config.n_groups, config.ssm_state_size),
        conv_width=config.conv_kernel,
        eps=eps,
        dt_limit=config.time_step_limit,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
    )
    mlp = MLPConfig(
        hidden, config.intermediate_size, config.mlp_bias, ("up_proj",), activation="relu2"
    )
    rotation = no_rotation(source.max_model_len, weights.device)  # despite its `rope_theta`

    layers: list[Layer] = []
    for depth, kind in enumerate(config.layers_block_type):
        block = weights.at(f"layers.{depth}")
        mixer, norm = block.at("mixer"), norms.load(block, "norm")
        match kind:
            case "linear_attention" | "mamba":
                layers.append(Mamba2(mamba, mixer, norm))
            case "full_attention" | "attention":
                layers.append(Attention(attention, mixer, norm, rotation))
            case "mlp":
                layers.append(MLP(mlp, mixer, norm))
            case "moe":
                shared = mixer.at("shared_experts")
                layers.append(Experts(_experts(config, mlp), mixer, norm, shared))
            case _:
                raise SetupError(f"A model with layers of the type {kind} is not supported.")
    return Body(layers, norms.load(weights, "norm_f"), rotation)


def _experts(config: Config, mlp: MLPConfig) -> ExpertsConfig:
    width = config.moe_latent_size or mlp.hidden
    return ExpertsConfig(
        routed=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        expert=replace(mlp, hidden=width, inner=config.moe_intermediate_size, bias=False),
        routing=sigmoid_routing(config),
        stacked=("experts.up_proj", "experts.down_proj"),
        shared=replace(mlp, inner=config.moe_shared_expert_intermediate_size),
        latent=("fc1_latent_proj", "fc2_latent_proj") if config.moe_latent_size else None,
    )
