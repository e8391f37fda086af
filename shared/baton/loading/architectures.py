"""The architectures that Baton serves. Classes go by name, so that reading this loads no torch."""

FAMILIES: dict[str, str] = {
    "BambaForCausalLM": "baton.models.bamba:Bamba",
    "GraniteMoeHybridForCausalLM": "baton.models.granite:Granite",
    "LlamaForCausalLM": "baton.models.llama:Llama",
    "Qwen3_5ForCausalLM": "baton.models.qwen3_5:Qwen35",
    "Qwen3_5ForConditionalGeneration": "baton.models.qwen3_5:Qwen35",
    "Qwen3_5MoeForCausalLM": "baton.models.qwen3_5:Qwen35",
    "Qwen3_5MoeForConditionalGeneration": "baton.models.qwen3_5:Qwen35",
}
