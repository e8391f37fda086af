"""Granite 4.0-H: Bamba's kinds of layer, with four multipliers and, in some sizes, experts.

The multipliers are folded into weights. The embedding's cannot be, since the head shares that
table. So the whole residual stream is kept smaller by that factor, which its norms undo.
"""

from typing import Any

from torch import Tensor

from baton.loading.source import ModelSource
from baton.models.bamba import load_mamba2
from baton.models.decoder import Decoder
from baton.models.experts import stack_experts
from baton.models.layers import Attention, Experts, Mamba2, SwiGLU
from baton.models.llama import head_dim, load_attention
from baton.models.rope import no_rotation, rotation_table
from baton.models.weights import Weights


class Granite(Decoder):
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        super().__init__(source, weights, "model")
        config = source.text_config
        hidden, dim = config["hidden_size"], head_dim(config)
        shrink = config.get("embedding_multiplier", 1.0)
        self.eps /= shrink**2
        output_scale = config.get("residual_multiplier", 1.0) / shrink
        query_scale = config.get("attention_multiplier", 1.0) * dim**0.5
        rotation = no_rotation(source.max_model_len, weights.device)
        if config.get("position_embedding_type") == "rope":
            rotation = rotation_table(config, dim, source.max_model_len, weights.device)

        attends = [kind in ("attention", "full_attention") for kind in config["layer_types"]]
        for depth, kind in enumerate(attends):
            name, index = f"model.layers.{depth}", attends[:depth].count(kind)
            norm = weights.exact(f"{name}.input_layernorm.weight", hidden)
            mixer: Attention | Mamba2
            if kind:
                place = f"{name}.self_attn"
                mixer = load_attention(config, weights, place, index, norm, rotation, query_scale)
                mixer.spec.eps = self.eps
            else:
                mixer = load_mamba2(config, weights, f"{name}.mamba", index, norm)
                mixer.eps = self.eps
            mixer.output *= output_scale
            self.add(mixer)
            self.add(self._feed_forward(config, weights, name, output_scale))
        self.norm = weights.exact("model.norm.weight", hidden) / config.get("logits_scaling", 1.0)

    def _feed_forward(
        self, config: dict[str, Any], weights: Weights, name: str, scale: float
    ) -> SwiGLU | Experts:
        hidden, wide = config["hidden_size"], config["shared_intermediate_size"]
        norm = weights.exact(f"{name}.post_attention_layernorm.weight", hidden)
        gate_up = weights.exact(f"{name}.shared_mlp.input_linear.weight", 2 * wide, hidden)
        down = weights.matrix(f"{name}.shared_mlp.output_linear.weight", hidden, wide)
        shared = SwiGLU(weights.fuse(norm, gate_up), down * scale, self.eps)
        if not (count := config.get("num_local_experts")):
            return shared

        name, inner = f"{name}.block_sparse_moe", config["intermediate_size"]
        parts = "router.layer.weight", "input_linear.weight", "output_linear.weight"
        if f"{name}.router.weight" in weights:  # as `transformers` names them in memory
            parts = "router.weight", "experts.gate_up_proj", "experts.down_proj"

        def read(expert: int) -> tuple[Tensor, Tensor]:
            gate_up = weights.one_of(f"{name}.{parts[1]}", expert, count, 2 * inner, hidden)
            down = weights.one_of(f"{name}.{parts[2]}", expert, count, hidden, inner)
            return gate_up * norm, down * scale

        router = weights.fuse(norm, weights.exact(f"{name}.{parts[0]}", count, hidden))
        return stack_experts(router, count, config["num_experts_per_tok"], inner, read, shared)
