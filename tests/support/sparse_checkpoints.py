"""Small checkpoints of the families with sparse latent attention, as they are published."""

import json

import pytest

from tests.support.checkpoints import _COMMON, CHAT_TEMPLATE, MAX_POSITIONS, _save

TOP_K = 24
SPARSE = _COMMON | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    # With fewer heads ReLU makes many scores zero, and `transformers` breaks such ties its own way.
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": TOP_K,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "rms_norm_eps": 1e-2,  # large enough to show which norms have it
}
UNREAD_KEYS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
YARN = {"type": "yarn", "factor": 64, "mscale": 1.0, "mscale_all_dim": 1.0}


def build_deepseek_v32(folder, **overrides):
    fields = {"n_group": 4, "topk_group": 2, "rope_theta": 10000}
    fields["rope_scaling"] = YARN | {"original_max_position_embeddings": MAX_POSITIONS // 64}
    return _build("DeepseekV32", folder, fields | overrides)


def build_glm_dsa(folder, **overrides):
    """As in GLM-5.2, some layers have no indexer."""
    fields = {"num_hidden_layers": 3, "index_topk_pattern": "FFS", "qk_nope_head_dim": 24}
    fields |= {"rope_interleave": True, "indexer_rope_interleave": True}
    return _build("GlmMoeDsa", folder, fields | overrides)


def _build(name, folder, own):
    """The config has only the published keys, and a draft head follows the last layer."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    fields = SPARSE | UNREAD_KEYS | {"num_nextn_predict_layers": 1} | own
    config = getattr(transformers, f"{name}Config")(**json.loads(json.dumps(fields)))
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    _save(model, folder, False, 0, CHAT_TEMPLATE)
    fields |= {"architectures": [type(model).__name__], "model_type": config.model_type}
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors[f"model.layers.{config.num_hidden_layers}.enorm.weight"] = torch.ones(
        config.hidden_size
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def deepseek_v32_folder(tmp_path_factory):
    return build_deepseek_v32(tmp_path_factory.mktemp("deepseek-v32"))


@pytest.fixture(scope="session")
def glm_dsa_folder(tmp_path_factory):
    return build_glm_dsa(tmp_path_factory.mktemp("glm-dsa"))
