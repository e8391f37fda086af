"""Llama: grouped-query attention in every layer, so its slot is empty."""

from baton.kernels.interface import AttentionSpec
from baton.models.decoder import Decoder, load_swiglu
from baton.models.layers import Attention
from baton.models.rope import rotation_table
from baton.models.source import ModelSource
from baton.models.weights import Weights


class Llama(Decoder):
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        super().__init__(source, weights, "model")
        config = source.text_config
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        dim = config.get("head_dim") or hidden // heads
        rotation = rotation_table(config, dim, source.max_model_len, weights.device)
        spec = AttentionSpec(heads, kv_heads, dim, False, rotation, None, None, self.eps)

        for index in range(config["num_hidden_layers"]):
            name = f"model.layers.{index}"
            project = weights.fuse(
                weights.exact(f"{name}.input_layernorm.weight", hidden),
                weights.exact(f"{name}.self_attn.q_proj.weight", heads * dim, hidden),
                weights.exact(f"{name}.self_attn.k_proj.weight", kv_heads * dim, hidden),
                weights.exact(f"{name}.self_attn.v_proj.weight", kv_heads * dim, hidden),
            )
            output = weights.matrix(f"{name}.self_attn.o_proj.weight", hidden, heads * dim)
            norm = weights.exact(f"{name}.post_attention_layernorm.weight", hidden)
            self.layers.append(Attention(index, spec, project, output))
            self.layers.append(load_swiglu(config, weights, f"{name}.mlp", norm))
        self.norm = weights.exact("model.norm.weight", hidden)
