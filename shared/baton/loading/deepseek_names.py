"""DeepSeek-V4's tensors go by the names that `transformers` gives them in memory.

Its published files have others, and `save_pretrained` writes a mixture of the two.
"""

import re
from collections.abc import Iterable

_PARTS = {
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "q_norm": "q_a_norm",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "ape": "position_bias",
    "attn_sink": "sinks",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "ffn": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
_PATHS = [  # once the parts have their new names
    (r"^embed\.", "embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"\bhc_head_", "hc_head.hc_"),
    (r"\bhc_(attn|ffn)_", r"\1_hc."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"(\.self_attn\..*?)\bnorm\.", r"\1kv_norm."),
    (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
]


def are_deepseek_v4s(names: Iterable[str]) -> bool:
    return any(name.startswith("hc_head") for name in names)


def as_in_transformers(name: str) -> str:
    name = ".".join(_PARTS.get(part, part) for part in name.split("."))
    for pattern, replacement in _PATHS:
        name = re.sub(pattern, replacement, name)
    return name
