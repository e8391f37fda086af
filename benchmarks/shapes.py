"""Makes a model folder with a published model's shape, to serve with --load-format dummy.

    python benchmarks/shapes.py qwen3.5-4b FOLDER

Every id of its made-up tokenizer decodes to a word, so streaming costs what it usually does.
"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def qwen(
    layers: int, hidden: int, inner: int, heads: int, kv: int, values: int, tied: bool
) -> dict:
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": values,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": tied,
    }


IMAGE_MARKER = "<|image_pad|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKER }}"
    "{% endfor %}{% endif %}{% endfor %}"
).replace("MARKER", repr(IMAGE_MARKER))
VISION_4B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "image_token_id": 248319,
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": 2560,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    },
}

SHAPES = {
    "qwen3.5-0.8b": qwen(24, 1024, 3584, 8, 2, 16, tied=True),
    "qwen3.5-4b": qwen(32, 2560, 9216, 16, 4, 32, tied=True) | VISION_4B,
    "qwen3.5-9b": qwen(32, 4096, 12288, 16, 4, 32, tied=False),
    "qwen3.5-27b": qwen(64, 5120, 17408, 24, 4, 48, tied=False),
    "qwen3.5-35b-a3b": qwen(40, 2048, 0, 16, 2, 32, tied=False)
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "bamba-9b": {
        "architectures": ["BambaForCausalLM"],
        "model_type": "bamba",
        "vocab_size": 128256,
        "max_position_embeddings": 262144,
        "num_hidden_layers": 32,
        "attn_layer_indices": [9, 18, 27],
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "rms_norm_eps": 1e-5,
    },
    "nemotron-3-nano": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    # The config class has its sizes as defaults. These are four of its 61 layers.
    "deepseek-v3.2": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "vocab_size": 129280,
        "max_position_embeddings": 163840,
        "num_hidden_layers": 4,
    },
    # The config class has Flash's sizes as defaults. These four of its 43 layers are of every kind.
    "deepseek-v4-flash": {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "max_position_embeddings": 1048576,
        "num_hidden_layers": 4,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    },
    # The config class has its sizes as defaults.
    "kimi-linear-48b-a3b": {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "vocab_size": 163840,
        "layer_types": [
            "full_attention" if number % 4 == 0 or number == 27 else "linear_attention"
            for number in range(1, 28)
        ],
    },
    "llama-3.1-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 5e5,
    },
}
# In the published formats, 18 of its layers fit an H100.
SHAPES["deepseek-v4-flash-fp4"] = SHAPES["deepseek-v4-flash"] | {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "expert_dtype": "fp4",
    "num_hidden_layers": 18,
}


def write_shape(name: str, folder: Path) -> Path:
    config = SHAPES[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "5.0.0"}))
    vocabulary = {byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    words = range(len(vocabulary), config["vocab_size"] - 1)
    vocabulary |= {f"Ġ{id}": id for id in words}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([IMAGE_MARKER])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


if __name__ == "__main__":
    write_shape(sys.argv[1], Path(sys.argv[2]))
