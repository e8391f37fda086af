"""Llama: grouped-query attention in every layer, so its slot is empty."""

from typing import Any

from torch import Tensor

from baton.kernels.interface import AttentionSpec
from baton.loading.source import ModelSource
from baton.models.decoder import Decoder, load_swiglu
from baton.models.layers import Attention
from baton.models.rope import rotation_table
from baton.models.weights import Weights


class Llama(Decoder):
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        super().__init__(source, weights, "model")
        config = source.text_config
        hidden = config["hidden_size"]
        rotation = rotation_table(config, head_dim(config), source.max_model_len, weights.device)

        for index in range(config["num_hidden_layers"]):
            name = f"model.layers.{index}"
            norm = weights.exact(f"{name}.input_layernorm.weight", hidden)
            self.add(load_attention(config, weights, f"{name}.self_attn", index, norm, rotation))
            norm = weights.exact(f"{name}.post_attention_layernorm.weight", hidden)
            self.add(load_swiglu(config, weights, f"{name}.mlp", norm))
        self.norm = weights.exact("model.norm.weight", hidden)


def head_dim(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def load_attention(
    config: dict[str, Any],
    weights: Weights,
    name: str,
    index: int,
    norm: Tensor,
    rotation: Tensor,
    query_scale: float = 1.0,
) -> Attention:
    hidden, heads, dim = config["hidden_size"], config["num_attention_heads"], head_dim(config)
    kv_heads, eps = config.get("num_key_value_heads") or heads, config.get("rms_norm_eps", 1e-6)
    spec = AttentionSpec(heads, kv_heads, dim, False, rotation, None, None, eps)
    q = weights.exact(f"{name}.q_proj.weight", heads * dim, hidden) * query_scale
    k, v = (weights.exact(f"{name}.{part}_proj.weight", kv_heads * dim, hidden) for part in "kv")
    output = weights.matrix(f"{name}.o_proj.weight", hidden, heads * dim)
    return Attention(index, spec, weights.fuse(norm, q, k, v), output)
