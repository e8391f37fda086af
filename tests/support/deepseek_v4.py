"""A small DeepSeek-V4 checkpoint, with a layer of each kind and the published window and ratios."""

import json
import re

import pytest

from tests.support.checkpoints import _COMMON, CHAT_TEMPLATE, MAX_POSITIONS, _save

TOP_K = 8  # entries, of four tokens each
YARN = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
FIELDS = {name: value for name, value in _COMMON.items() if name != "intermediate_size"} | {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "num_attention_heads": 8,
    "o_groups": 4,
    "o_lora_rank": 32,
    "q_lora_rank": 32,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "sliding_window": 128,
    # With fewer heads ReLU makes many scores zero, and `transformers` breaks such ties its own way.
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": TOP_K,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,  # low enough to bind
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-2,  # large enough to show which norms have it
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN | {"original_max_position_embeddings": MAX_POSITIONS // 16},
}
# From the names that `save_pretrained` writes.
PUBLISHED = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def build_deepseek_v4(folder, published=True, **overrides):
    """With the published names and config, or else as `save_pretrained` leaves it."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    fields, draw = FIELDS | overrides, torch.Generator().manual_seed(0)
    config = transformers.DeepseekV4Config(**json.loads(json.dumps(fields)))
    model = transformers.DeepseekV4ForCausalLM(config)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=draw)
        elif name.endswith("tid2eid"):
            order = torch.rand((len(buffer), config.n_routed_experts), generator=draw).argsort()
            buffer.copy_(order[:, : buffer.shape[1]])
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.fill_(3)  # so that they count beside a whole window
    _save(model, folder, False, 0, CHAT_TEMPLATE)
    if published:
        fields |= {"architectures": [type(model).__name__], "model_type": config.model_type}
        (folder / "config.json").write_text(json.dumps(fields, indent=2))
        path = folder / "model.safetensors"
        tensors = {published_name(name): each.clone() for name, each in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    return folder


def published_name(name):
    for pattern, replacement in PUBLISHED.items():
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture(scope="session")
def deepseek_v4_folder(tmp_path_factory):
    return build_deepseek_v4(tmp_path_factory.mktemp("deepseek-v4"))
