"""The architectures that Baton serves. It names their modules, so reading it loads no torch."""

from typing import Any, NamedTuple

from baton.errors import SetupError


class Family(NamedTuple):
    module: str  # of `baton.models`
    model_type: str  # as in config.json
    config_class: str  # the one in `transformers` for its language model
    draft_head: bool = False  # a checkpoint may have one, which its module's `build_head` reads


_QWEN3_5 = Family("qwen3_5", "qwen3_5", "Qwen3_5TextConfig", draft_head=True)
_QWEN3_5_MOE = Family("qwen3_5", "qwen3_5_moe", "Qwen3_5MoeTextConfig", draft_head=True)

FAMILIES = {
    "BambaForCausalLM": Family("bamba", "bamba", "BambaConfig"),
    "DeepseekV32ForCausalLM": Family("deepseek_v32", "deepseek_v32", "DeepseekV32Config"),
    "DeepseekV4ForCausalLM": Family(
        "deepseek_v4", "deepseek_v4", "DeepseekV4Config", draft_head=True
    ),
    "GlmMoeDsaForCausalLM": Family("deepseek_v32", "glm_moe_dsa", "GlmMoeDsaConfig"),
    "GraniteMoeHybridForCausalLM": Family("granite", "granitemoehybrid", "GraniteMoeHybridConfig"),
    "KimiLinearForCausalLM": Family("kimi_linear", "kimi_linear", "KimiLinearConfig"),
    "LlamaForCausalLM": Family("llama", "llama", "LlamaConfig"),
    "NemotronHForCausalLM": Family("nemotron_h", "nemotron_h", "NemotronHConfig"),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3", "Qwen3Config"),
    "Qwen3MoeForCausalLM": Family("qwen3", "qwen3_moe", "Qwen3MoeConfig"),
    "Qwen3NextForCausalLM": Family("qwen3_next", "qwen3_next", "Qwen3NextConfig", draft_head=True),
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_MOE,
}
# Their language models also call themselves Kimi Linear. By model_type, and by keys of their own.
_LATER_KIMIS = {
    "K3.1": {"kimi_k31", "dsa_config"},
    "K3": {
        *("kimi_k3", "attn_res_block_size", "mla_use_output_gate", "routed_expert_hidden_size"),
        *("activation_situ_beta", "gate_lower_bound", "use_full_rank_gate"),
    },
}


def architecture_of(model: str, config: dict[str, Any]) -> str:
    """A key of FAMILIES."""
    model_type = (config.get("model_type") or "").removesuffix("_text")
    if model_type.startswith("kimi") or "KimiLinearForCausalLM" in (
        config.get("architectures") or ()
    ):
        _refuse_later_kimis(model, config)
    if model_type == "deepseek_v41" or "DeepseekV41" in str(config.get("architectures")):
        raise SetupError(
            f"{model} is DeepSeek-V4.1, which is another model than V4. Baton does not serve it, "
            "because transformers has no such model to check it against."
        )
    by_type = [name for name, family in FAMILIES.items() if family.model_type == model_type]
    # A model saved under FSDP has that in front of its class's name.
    names = [name.removeprefix("FSDP") for name in config.get("architectures") or by_type]
    known = [name for name in names if name in FAMILIES]
    if not known:
        raise SetupError(
            f"{model} has the architecture {[*names, model_type or 'unnamed'][0]}, "
            f"which Baton does not serve. It serves {', '.join(FAMILIES)}."
        )
    if model_type and known[0] not in by_type:
        raise SetupError(
            f"The config.json of {model} names {known[0]}, but its model_type is {model_type}, "
            "which transformers loads as another model: correct one of them."
        )
    return known[0]


def _refuse_later_kimis(model: str, config: dict[str, Any]) -> None:
    text = config.get("text_config") or config
    fields = text | (text.get("linear_attn_config") or {})
    marks = {config.get("model_type"), *(key for key, value in fields.items() if value)}
    for name, own in _LATER_KIMIS.items():
        if found := own & marks:
            raise SetupError(
                f"{model} is Kimi {name}, by {min(found)} in its config.json. Baton does not serve "
                "it, because transformers has no such model to check it against."
            )
