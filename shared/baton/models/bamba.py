"""Bamba: Mamba-2 in most layers, and Llama's attention in a few."""

from typing import Any

import torch
from torch import Tensor

from baton.kernels.interface import Mamba2Spec
from baton.loading.source import ModelSource
from baton.models.decoder import Decoder, load_swiglu
from baton.models.layers import Mamba2
from baton.models.llama import head_dim, load_attention
from baton.models.rope import rotation_table
from baton.models.weights import Weights


class Bamba(Decoder):
    def __init__(self, source: ModelSource, weights: Weights) -> None:
        super().__init__(source, weights, "model")
        config: dict[str, Any] = source.text_config | {"partial_rotary_factor": 0.5}
        hidden, attending = config["hidden_size"], config.get("attn_layer_indices") or []
        rotation = rotation_table(config, head_dim(config), source.max_model_len, weights.device)

        attends = [depth in attending for depth in range(config["num_hidden_layers"])]
        for depth, kind in enumerate(attends):
            name, index = f"model.layers.{depth}", attends[:depth].count(kind)
            norm = weights.exact(f"{name}.input_layernorm.weight", hidden)
            self.add(
                load_attention(config, weights, f"{name}.self_attn", index, norm, rotation)
                if kind
                else load_mamba2(config, weights, f"{name}.mamba", index, norm)
            )
            norm = weights.exact(f"{name}.pre_ff_layernorm.weight", hidden)
            self.add(load_swiglu(config, weights, f"{name}.feed_forward", norm))
        self.norm = weights.exact("model.final_layernorm.weight", hidden)


def load_mamba2(
    config: dict[str, Any], weights: Weights, name: str, index: int, norm: Tensor
) -> Mamba2:
    hidden, heads, groups = config["hidden_size"], config["mamba_n_heads"], config["mamba_n_groups"]
    inner, state_dim = config["mamba_expand"] * hidden, config["mamba_d_state"]
    channels, eps = inner + 2 * groups * state_dim, config.get("rms_norm_eps", 1e-6)
    conv = weights.exact(f"{name}.conv1d.weight", channels, 1, config["mamba_d_conv"])
    spec = Mamba2Spec(
        heads,
        groups,
        inner // heads,
        state_dim,
        conv=conv[:, 0].T.contiguous(),
        conv_bias=weights.exact(f"{name}.conv1d.bias", channels)
        if config.get("mamba_conv_bias", True)
        else conv.new_zeros(channels),
        decay_rate=weights.exact(f"{name}.A_log", heads).exp(),
        dt_bias=weights.exact(f"{name}.dt_bias", heads),
        dt_limit=_dt_limit(config),
        skip=weights.exact(f"{name}.D", heads),
        norm=weights.exact(f"{name}.norm.weight", inner),
        eps=eps,
    )
    project = weights.exact(f"{name}.in_proj.weight", inner + channels + heads, hidden)
    output = weights.matrix(f"{name}.out_proj.weight", hidden, inner)
    return Mamba2(index, spec, weights.fuse(norm, project), output, eps)


def _dt_limit(config: dict[str, Any]) -> tuple[float, float]:
    # JSON has no infinity, so `transformers` writes {"__float__": "Infinity"}.
    least, most = (
        float(bound["__float__"] if isinstance(bound, dict) else bound)
        for bound in config.get("time_step_limit") or (0, torch.inf)
    )
    return least, min(most, 1e30)
