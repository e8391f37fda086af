"""Qwen3.5's language model: three gated DeltaNet layers to each gated attention layer."""

from typing import Any

from torch import Tensor

from baton.kernels.interface import AttentionSpec, DeltaNetSpec
from baton.loading.source import ModelSource
from baton.models.decoder import Decoder, load_swiglu
from baton.models.experts import stack_experts
from baton.models.layers import Attention, DeltaNet, Experts
from baton.models.rope import rotation_table
from baton.models.vision import VisionTower
from baton.models.weights import Weights


class Qwen35(Decoder):
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        with_vision = "model.language_model.embed_tokens.weight" in weights
        prefix = "model.language_model" if with_vision else "model"
        super().__init__(source, weights, prefix)
        defaults: dict[str, Any] = {"partial_rotary_factor": 0.25, "rms_norm_eps": self.eps}
        config = defaults | source.text_config
        hidden = config["hidden_size"]
        # For text, the three axes of its multimodal RoPE have the same position: plain RoPE.
        rotation = rotation_table(config, config["head_dim"], source.max_model_len, weights.device)

        kinds = _layer_types(config)
        for depth, kind in enumerate(kinds):
            name, index = f"{prefix}.layers.{depth}", kinds[:depth].count(kind)
            norm = _norm(weights, f"{name}.input_layernorm", hidden)
            self.add(
                _attention(config, weights, f"{name}.self_attn", index, norm, rotation)
                if kind == "full_attention"
                else _delta_net(config, weights, f"{name}.linear_attn", index, norm)
            )
            norm = _norm(weights, f"{name}.post_attention_layernorm", hidden)
            load = _experts if config.get("num_experts") else load_swiglu
            self.add(load(config, weights, f"{name}.mlp", norm))
        self.norm = _norm(weights, f"{prefix}.norm", hidden)
        if source.images and (source.dummy or "model.visual.pos_embed.weight" in weights):
            self.vision = VisionTower(source, source.images, weights, rotation)


def _layer_types(config: dict[str, Any]) -> list[str]:
    interval = config.get("full_attention_interval", 4)
    return config.get("layer_types") or [
        "linear_attention" if (depth + 1) % interval else "full_attention"
        for depth in range(config["num_hidden_layers"])
    ]


def _norm(weights: Weights, name: str, size: int) -> Tensor:
    """Stored around zero, unlike the weight of DeltaNet's gated norm."""
    return 1 + weights.exact(f"{name}.weight", size)


def _attention(
    config: dict[str, Any], weights: Weights, name: str, index: int, norm: Tensor, rotation: Tensor
) -> Attention:
    hidden, dim = config["hidden_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    both = weights.exact(f"{name}.q_proj.weight", heads * 2 * dim, hidden)
    q, gate = (half.flatten(0, 1) for half in both.view(heads, 2, dim, hidden).unbind(1))
    k, v = (weights.exact(f"{name}.{part}_proj.weight", kv_heads * dim, hidden) for part in "kv")
    q_norm, k_norm = (_norm(weights, f"{name}.{part}_norm", dim) for part in "qk")
    spec = AttentionSpec(
        heads, kv_heads, dim, True, rotation, q_norm, k_norm, config["rms_norm_eps"]
    )
    output = weights.matrix(f"{name}.o_proj.weight", hidden, heads * dim)
    return Attention(index, spec, weights.fuse(norm, q, k, v, gate), output)


def _delta_net(
    config: dict[str, Any], weights: Weights, name: str, index: int, norm: Tensor
) -> DeltaNet:
    hidden, width = config["hidden_size"], config["linear_conv_kernel_dim"]
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * key_heads * key_dim + heads * value_dim
    spec = DeltaNetSpec(
        key_heads,
        heads,
        key_dim,
        value_dim,
        conv=weights.exact(f"{name}.conv1d.weight", channels, 1, width)[:, 0].T.contiguous(),
        decay_rate=weights.exact(f"{name}.A_log", heads).exp(),
        dt_bias=weights.exact(f"{name}.dt_bias", heads),
        norm=weights.exact(f"{name}.norm.weight", value_dim),
        eps=config["rms_norm_eps"],
    )
    sizes = {"qkv": channels, "z": heads * value_dim, "b": heads, "a": heads}
    parts = (weights.exact(f"{name}.in_proj_{p}.weight", size, hidden) for p, size in sizes.items())
    output = weights.matrix(f"{name}.out_proj.weight", hidden, heads * value_dim)
    return DeltaNet(index, spec, weights.fuse(norm, *parts), output)


def _experts(config: dict[str, Any], weights: Weights, name: str, norm: Tensor) -> Experts:
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    count, stack = config["num_experts"], f"{name}.experts"

    def read(expert: int) -> tuple[Tensor, Tensor]:
        if f"{stack}.gate_up_proj" in weights:
            gate_up = weights.one_of(f"{stack}.gate_up_proj", expert, count, 2 * inner, hidden)
            down = weights.one_of(f"{stack}.down_proj", expert, count, hidden, inner)
            return gate_up * norm, down
        alone = load_swiglu(
            config | {"intermediate_size": inner}, weights, f"{stack}.{expert}", norm
        )
        return alone.gate_up, alone.down

    wide = {"intermediate_size": config["shared_expert_intermediate_size"]}
    shared = load_swiglu(config | wide, weights, f"{name}.shared_expert", norm)
    router = weights.fuse(
        norm,
        weights.exact(f"{name}.gate.weight", count, hidden),
        weights.exact(f"{name}.shared_expert_gate.weight", 1, hidden),
    )
    return stack_experts(router, count, config["num_experts_per_tok"], inner, read, shared)
