"""Small random checkpoints of Kimi Linear, as published and as `transformers` saves them."""

import json

import pytest

from tests.support.checkpoints import _COMMON, CHAT_TEMPLATE, _save

# What `save_pretrained` writes in place of `linear_attn_config` and `first_k_dense_replace`.
KDA_KEYS = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}


def build_kimi(folder, published=True, **overrides):
    """In each head, some channels forget within a token and others over thousands.

    The strongest log decays are below -20 a token, so 16 tokens overflow a scan that divides.
    """
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    fields = _COMMON | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_heads": 4,
        "linear_head_dim": 16,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "pad_token_id": None,
    }
    fields |= overrides
    fields["num_key_value_heads"] = fields["num_attention_heads"]
    model = transformers.KimiLinearForCausalLM(transformers.KimiLinearConfig(**fields))
    path = _save(model, folder, False, 0, CHAT_TEMPLATE) / "model.safetensors"

    tensors, draw = {}, torch.Generator().manual_seed(0)
    for name, tensor in load_file(path).items():
        if name.endswith("A_log"):
            tensor = torch.empty(tensor.shape).uniform_(1, 2.75, generator=draw)
        elif name.endswith("dt_bias"):
            tensor = torch.empty(tensor.shape).uniform_(-12, 2, generator=draw)
        elif name.endswith("e_score_correction_bias"):
            tensor = torch.empty(tensor.shape).normal_(std=0.1, generator=draw)
        if published:
            name = name.replace("layers.0.block_sparse_moe", "layers.0.mlp")
        tensors[name] = tensor.bfloat16().float()
    save_file(tensors, path, {"format": "pt"})
    if published:
        _publish_config(folder / "config.json")
    return folder


def _publish_config(path):
    config = json.loads(path.read_text())
    kinds = list(enumerate(config.pop("layer_types"), 1))
    config["linear_attn_config"] = {new: config.pop(old) for old, new in KDA_KEYS.items()} | {
        "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in kinds if kind == "full_attention"],
    }
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config |= {"head_dim": 72, "mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_kimi.KimiLinearForCausalLM"}
    path.write_text(json.dumps(config, indent=2))


@pytest.fixture(scope="session")
def kimi_folder(tmp_path_factory):
    return build_kimi(tmp_path_factory.mktemp("kimi"))
