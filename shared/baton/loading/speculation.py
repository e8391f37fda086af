"""What --speculative-config asks for, with vLLM's keys. It imports no torch."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from safetensors import safe_open

from baton.errors import SetupError
from baton.loading.architectures import FAMILIES
from baton.loading.source import ModelSource
from baton.options import EngineOptions

MAX_DRAFTS = 15
HEAD_DRAFTS, LOOKUP_DRAFTS = 3, 7  # by default
# Qwen's and DeepSeek-V4's. A DSpark drafter is stored under `mtp` too, and has neither.
_HEAD_MARKS = "mtp.pre_fc_norm_hidden.weight", "mtp.0.h_proj.weight"

NGram = Annotated[int, Meta(ge=1, le=64)]


class SpeculativeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    method: Literal["mtp", "deepseek_mtp", "qwen3_5_mtp", "qwen3_next_mtp", "ngram", "ngram_gpu"]
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)] | None = None
    prompt_lookup_min: NGram | None = None
    prompt_lookup_max: NGram | None = None
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    synthetic_acceptance_length: Annotated[float, Meta(ge=1)] | None = None

    @property
    def by_head(self) -> bool:
        return self.method.endswith("mtp")

    @property
    def drafts(self) -> int:
        """The most for one sequence in one step."""
        return self.num_speculative_tokens or (HEAD_DRAFTS if self.by_head else LOOKUP_DRAFTS)

    @property
    def lookup_lengths(self) -> tuple[int, int]:
        """Of the shortest match that counts, and of the longest that is told from longer ones."""
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return shortest, self.prompt_lookup_max or max(8, shortest)

    @property
    def synthetic_chance(self) -> float | None:
        """Of each draft after accepted ones, such that all of them give the acceptance length."""
        if (length := self.synthetic_acceptance_length) is None:
            return None
        low, high = 0.0, 1.0
        while high - low > 1e-9:
            middle = (low + high) / 2
            short = sum(middle**depth for depth in range(self.drafts + 1)) < length
            low, high = (middle, high) if short else (low, middle)
        return low


def read_speculation(source: ModelSource, options: EngineOptions) -> SpeculativeConfig | None:
    if not options.speculative_config:
        return None
    if not options.speculation:
        raise SetupError("--no-speculation contradicts --speculative-config: drop one of them.")
    try:
        config = msgspec.convert(options.speculative_config, SpeculativeConfig)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`", "").replace("$.", "")
        raise SetupError(
            f'--speculative-config: {problem}. It takes the method "mtp" or "ngram", and up to '
            f"{MAX_DRAFTS} for num_speculative_tokens."
        ) from None
    if objection := _objection(config, source):
        raise SetupError(f"--speculative-config: {objection}.")
    return config


def _objection(config: SpeculativeConfig, source: ModelSource) -> str | None:
    length, (shortest, longest) = config.synthetic_acceptance_length, config.lookup_lengths
    if config.by_head and not has_head(source):
        return f'{source.options.model} has no MTP head that Baton can run: use the method "ngram"'
    if shortest > longest:
        return "prompt_lookup_min is over prompt_lookup_max"
    if (config.rejection_sample_method == "synthetic") != (length is not None):
        return 'rejection_sample_method "synthetic" and synthetic_acceptance_length go together'
    if length and not source.dummy:
        return "synthetic acceptance gives wrong replies, and so needs --load-format dummy"
    if length and length > config.drafts + 1:
        return f"synthetic_acceptance_length is at most {config.drafts + 1} with so few drafts"
    return None


def has_head(source: ModelSource) -> bool:
    """By the tensors once they are here: a fine-tune keeps the config's key, and drops the head."""
    if not FAMILIES[source.architecture].draft_head:
        return False
    if not source.weight_files:
        keys = "mtp_num_hidden_layers", "num_nextn_predict_layers"
        return all(source.text_config.get(key, True) for key in keys)
    names = (name for path in source.weight_files for name in safe_open(path, "numpy").keys())  # noqa: SIM118
    return any(name.endswith(_HEAD_MARKS) for name in names)
