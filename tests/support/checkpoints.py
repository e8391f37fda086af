"""Small random checkpoints, written by `transformers`, in which every piece of state matters.

With `transformers`' own initial values a DeltaNet layer forgets within a token and all norms are
alike, so a server that lost its state would still match. Keyword arguments override the config.
"""

import itertools
import json
import string

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 2048
MAX_POSITIONS = 16384
FAMILIES = ["qwen", "llama", "bamba", "granite", "qwen_moe", "granite_moe"]  # each has NAME_folder
FAMILIES += ["qwen3", "qwen3_moe", "qwen3_next", "kimi"]
FAMILIES += ["nemotron", "nemotron_latent", "deepseek_v32", "glm_dsa", "deepseek_v4"]
# For a test that `make test` runs on every family that it has time for.
EACH_FAMILY = [
    pytest.param(f, marks=[pytest.mark.thorough] * (f == "deepseek_v4")) for f in FAMILIES
]

# Their ids follow the 256 bytes, below the ids that tests and benchmarks draw prompts from.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MARKUP_TOKENS += ["<tool_response>", "</tool_response>"]
TOKEN_IDS = {text: 256 + n for n, text in enumerate(SPECIAL_TOKENS + MARKUP_TOKENS)}
END_OF_TEXT = TOKEN_IDS["<|endoftext|>"]
END_OF_TURN = TOKEN_IDS["<|im_end|>"]

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_POSITIONS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": END_OF_TEXT,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_chunk_size": 32}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def build_qwen(
    folder, *, text_only=False, sharded=False, seed=0, chat_template=CHAT_TEMPLATE, **overrides
):
    """Qwen3.5 as published, with a vision tower and a tied head, or its language model alone.

    With `num_experts` it is the mixture of experts.
    """
    import transformers

    def part(name):
        return getattr(transformers, f"Qwen3_5{'Moe' * ('num_experts' in overrides)}{name}")

    text = (
        _COMMON
        | _DELTA_NET
        | {
            "num_hidden_layers": 4,
            "head_dim": 32,
            "tie_word_embeddings": True,
        }
    )
    tower = overrides.pop("vision", {})
    text |= overrides
    kinds = itertools.cycle(["linear_attention", "full_attention"])
    text.setdefault("layer_types", list(itertools.islice(kinds, text["num_hidden_layers"])))
    pairs = text["head_dim"] // 8
    text.setdefault(
        "rope_parameters",
        {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3],
        },
    )
    if text_only:
        model = part("ForCausalLM")(part("TextConfig")(**text))
    else:
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "patch_size": 2,
            "num_position_embeddings": 4,
            "out_hidden_size": text["hidden_size"],
        }
        config = part("Config")(
            text_config=text,
            vision_config=vision | tower,
            tie_word_embeddings=text["tie_word_embeddings"],
        )
        model = part("ForConditionalGeneration")(config)
    return _save(model, folder, sharded, seed, chat_template)


def build_llama(folder, *, sharded=False, seed=0, chat_template=CHAT_TEMPLATE, **overrides):
    """Llama 3.1. Its original context is short, so that short prompts show the RoPE scaling."""
    import transformers

    config = _COMMON | {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | overrides))
    _save(model, folder, sharded, seed, chat_template)

    # The published checkpoints spell their RoPE settings as `transformers` 4 did.
    saved = json.loads((folder / "config.json").read_text())
    scaling = saved.pop("rope_parameters")
    saved["rope_theta"] = scaling.pop("rope_theta")
    saved["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    return folder


def build_qwen3(folder, **overrides):
    """With `num_experts` it is the mixture of experts."""
    import transformers

    name = f"Qwen3{'Moe' * ('num_experts' in overrides)}"
    fields = _COMMON | {"num_hidden_layers": 2, "head_dim": 32} | overrides
    config = getattr(transformers, f"{name}Config")(**fields)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    return _save(model, folder, False, 0, CHAT_TEMPLATE)


def build_qwen3_next(folder, **overrides):
    import transformers

    fields = {"num_hidden_layers": 3, "head_dim": 32, "full_attention_interval": 2}
    config = transformers.Qwen3NextConfig(
        **_COMMON | _DELTA_NET | QWEN_EXPERTS | fields | overrides
    )
    return _save(transformers.Qwen3NextForCausalLM(config), folder, False, 0, CHAT_TEMPLATE)


def build_bamba(folder, **overrides):
    import transformers

    config = _COMMON | _MAMBA2 | {"num_hidden_layers": 3, "attn_layer_indices": [1]}
    model = transformers.BambaForCausalLM(transformers.BambaConfig(**config | overrides))
    return _save(model, folder, False, 0, CHAT_TEMPLATE)


def build_granite(folder, **overrides):
    """Granite 4.0-H, dense unless `num_local_experts` is given. No multiplier is left at 1."""
    import transformers

    config = {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.8,
        "attention_multiplier": 0.4,
        "logits_scaling": 1.25,
        "rms_norm_eps": 1e-2,  # large enough to show in which scale a norm applies it
    }
    config = transformers.GraniteMoeHybridConfig(**_COMMON | _MAMBA2 | config | overrides)
    _save(transformers.GraniteMoeHybridForCausalLM(config), folder, False, 0, CHAT_TEMPLATE)

    # The published checkpoints use the older names of the kinds of layer.
    text = (folder / "config.json").read_text()
    text = text.replace("linear_attention", "mamba").replace("full_attention", "attention")
    (folder / "config.json").write_text(text)
    return folder


def build_nemotron(folder, pattern="ME*-", **overrides):
    """Nemotron 3, with a layer for each letter. Its shared expert is as wide as two others."""
    import torch
    import transformers

    config = {
        "hybrid_override_pattern": pattern,
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "routed_scaling_factor": 2.5,
        "pad_token_id": None,
    }
    config = transformers.NemotronHConfig(**_COMMON | config | overrides)
    model, draw = transformers.NemotronHForCausalLM(config), torch.Generator().manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1, generator=draw)
    return _save(model, folder, False, 0, CHAT_TEMPLATE)


def _save(model, folder, sharded, seed, chat_template):
    _randomize(model, seed)
    size = sum(parameter.nbytes for parameter in model.parameters())
    model.save_pretrained(folder, max_shard_size=size // 3 if sharded else 2 * size)
    write_tokenizer(folder, model.config.get_text_config().vocab_size, chat_template)
    return folder


def _randomize(model, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            # The heads forget over about 30 to 1,000 tokens.
            value = torch.linspace(-7.0, -3.5, len(parameter)) + 0.1 * noise
        elif name.endswith("bias"):
            value = 0.3 * noise
        elif parameter.ndim == 1:
            # Some norms scale by their weight and some by one more, so start from the default.
            value = parameter.data + 0.3 * noise
        elif name.endswith(("embed_tokens.weight", "embeddings.weight", "lm_head.weight")):
            # Logits a few units apart, so that rounding seldom decides the likeliest token.
            value = 3.0 * noise / parameter.shape[1] ** 0.5
        elif ".experts." in name:
            value = noise / parameter.shape[-1] ** 0.5
        else:
            value = noise / parameter[0].numel() ** 0.5
        # Exact in bf16, so that a bf16 run and its fp32 reference have the same weights.
        parameter.data.copy_(value.bfloat16())


def write_tokenizer(folder, vocab_size=VOCAB_SIZE, chat_template=CHAT_TEMPLATE):
    """Byte-level BPE: the bytes, the chat tokens, then runs of lower-case letters."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *TOKEN_IDS]
    runs = (
        first + "".join(rest)
        for length in itertools.count(1)
        for first in "Ġ" + string.ascii_lowercase
        for rest in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(runs, vocab_size - len(pieces)))
    vocabulary = {piece: n for n, piece in enumerate(pieces + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKUP_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(chat_template)


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return build_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def shallow_folder(tmp_path_factory):
    """Qwen with one layer of each kind. Its steps take half as long, for tests that need many."""
    return build_qwen(tmp_path_factory.mktemp("shallow"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def qwen_text_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen-text")
    return build_qwen(folder, text_only=True, sharded=True, seed=1, tie_word_embeddings=False)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return build_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bamba_folder(tmp_path_factory):
    """With a bias in every projection."""
    biases = {"attention_bias": True, "mlp_bias": True, "mamba_proj_bias": True}
    return build_bamba(tmp_path_factory.mktemp("bamba"), mamba_n_groups=2, **biases)


@pytest.fixture(scope="session")
def granite_folder(tmp_path_factory):
    return build_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def granite_moe_folder(tmp_path_factory):
    """Its shared expert is one and a half times as wide as the others."""
    folder = tmp_path_factory.mktemp("granite-moe")
    return build_granite(folder, num_local_experts=5, num_experts_per_tok=3, intermediate_size=64)


@pytest.fixture(scope="session")
def qwen_moe_folder(tmp_path_factory):
    return build_qwen(tmp_path_factory.mktemp("qwen-moe"), **QWEN_EXPERTS)


@pytest.fixture(scope="session")
def qwen3_folder(tmp_path_factory):
    return build_qwen3(tmp_path_factory.mktemp("qwen3"), attention_bias=True)


@pytest.fixture(scope="session")
def qwen3_moe_folder(tmp_path_factory):
    """Its first layer is dense, and its chosen experts' weights add up to less than 1."""
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = tmp_path_factory.mktemp("qwen3-moe")
    return build_qwen3(folder, **experts, mlp_only_layers=[0], norm_topk_prob=False)


@pytest.fixture(scope="session")
def qwen3_next_folder(tmp_path_factory):
    """Its shared expert is twice as wide as the others."""
    folder = tmp_path_factory.mktemp("qwen3-next")
    return build_qwen3_next(folder, shared_expert_intermediate_size=64)


@pytest.fixture(scope="session")
def nemotron_folder(tmp_path_factory):
    return build_nemotron(tmp_path_factory.mktemp("nemotron"))


@pytest.fixture(scope="session")
def nemotron_latent_folder(tmp_path_factory):
    """With latent experts that are chosen by group, and a bias wherever one may be."""
    experts = {"moe_latent_size": 32, "n_group": 4, "topk_group": 2}
    folder = tmp_path_factory.mktemp("nemotron-latent")
    return build_nemotron(folder, "ME*E", **experts, mlp_bias=True, use_bias=True)


@pytest.fixture(scope="session")
def smollm2_folder():
    from baton.loading.source import resolve
    from baton.options import ModelOptions

    return resolve(ModelOptions(model=SMOLLM2), weights=True).folder
