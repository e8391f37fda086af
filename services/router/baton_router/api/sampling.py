"""The fields that every generating route takes, and the worker's `Sampling` that they ask for."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

import random
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from baton.loading.source import ModelSource
from baton.protocol.messages import Sampling
from baton.protocol.tokens import pack
from baton_router.api.body import Body, Count, Token, check_limit
from baton_router.api.errors import ApiError
from baton_router.api.options import ApiOptions
from baton_router.tenants.keys_file import Priority
from baton_router.text.tokenizer import Tokenizer

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

_MODEL_MAY_SET = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# Below this a temperature or a top_p leaves one token, and dividing by it may overflow.
_NEXT_TO_ZERO = 1e-5
# Bad words are looked for in every step, at each length that one has.
_MOST_BAD_WORDS = 1024
_LONGEST_BAD_WORD = 128
BadWord = Annotated[str, Meta(max_length=_LONGEST_BAD_WORD, pattern=r"\S")]

# vLLM's ways for a request to change how its prompt is made. Here only the server's flags can.
TEMPLATE_OPTIONS: dict[str, list[Any]] = {
    "chat_template": [],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
}


class SamplingBody(Body, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
        | {"session_id", "stream_interval", "spaces_between_special_tokens"}
    )
    NEUTRAL: ClassVar[dict[str, list[Any]]] = TEMPLATE_OPTIONS | {
        "best_of": [1],
        "use_beam_search": [False],
        "early_stopping": [False],
        "length_penalty": [1],
        "logits_processors": [[]],
        "repetition_detection": [],
        "watermarking": [False],
        "moderation": [],
        "vllm_xargs": [{}],
        "kv_transfer_params": [{}],
        "ec_transfer_params": [{}],
        "mm_payload": [],
        "return_mm_kwargs": [False],
    }

    stream: bool = False
    priority: Priority = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[Token, Annotated[float, Meta(ge=-100, le=100)]] = {}
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: str | list[str] = []
    stop_token_ids: Annotated[list[Token], Meta(max_length=1024)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    allowed_token_ids: Annotated[list[Token], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[BadWord], Meta(max_length=_MOST_BAD_WORDS)] = []
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    include_reasoning: bool = True


def stop_strings(stop: str | list[str], options: ApiOptions, param: str = "stop") -> list[str]:
    stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
    check_limit(param, len(stops), "strings", options.max_stop_strings, "--max-stop-strings")
    longest = max(map(len, stops), default=0)
    check_limit(param, longest, "characters", options.max_stop_chars, "--max-stop-chars")
    return stops


def check_tokens(param: str, highest: int, source: ModelSource) -> None:
    if highest >= source.vocab_size:
        raise ApiError(param, f"token {highest} is outside the vocabulary of {source.vocab_size}.")


def check_min_tokens(body: SamplingBody, max_tokens: int) -> None:
    if body.min_tokens > max_tokens:
        raise ApiError("min_tokens", f"the reply may have only {max_tokens} tokens.")


def choose_seed(body: SamplingBody) -> int:
    seed = random.getrandbits(64) if body.seed in (None, -1) else body.seed or 0
    return (seed + 2**63) % 2**64 - 2**63


def sampling(
    body: SamplingBody,
    source: ModelSource,
    tokenizer: Tokenizer,
    max_tokens: int,
    constrained: bool,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
) -> Sampling:
    """Without the grammar, which a `constrained` reply gets once it has been tried."""
    check_tokens("logit_bias", max(body.logit_bias, default=0), source)
    check_tokens("stop_token_ids", max(body.stop_token_ids, default=0), source)
    allowed = set(body.allowed_token_ids or ())
    check_tokens("allowed_token_ids", max(allowed, default=0), source)
    bad_words = _spellings(body.bad_words, tokenizer)
    if allowed and allowed <= {word[0] for word in bad_words if len(word) == 1}:
        raise ApiError("bad_words", "they bar every one of the `allowed_token_ids`.")
    check_min_tokens(body, max_tokens)
    if body.min_tokens and constrained:
        raise ApiError("min_tokens", "it cannot be kept while a format or a call is enforced.")

    chosen: dict[str, Any] = {}
    for name in _MODEL_MAY_SET:
        value = getattr(body, name)
        value = source.sampling_defaults.get(name) if value is None else value
        if value is not None:
            chosen[name] = value
    if min(chosen.get("temperature", 1), chosen.get("top_p", 1)) < _NEXT_TO_ZERO:
        chosen |= {"temperature": 0.0, "top_p": 1.0}
    if not 0 < chosen.get("top_k", 0) < source.vocab_size:
        chosen["top_k"] = 0

    # Once a grammar is complete it allows nothing but an end token.
    ends = () if body.ignore_eos and not constrained else source.eos_tokens
    return Sampling(
        max_tokens=max_tokens,
        seed=choose_seed(body),
        min_tokens=body.min_tokens,
        stop_tokens=tuple(dict.fromkeys([*ends, *body.stop_token_ids])),
        logit_bias=body.logit_bias,
        logprobs=logprobs if logprobs is None else min(logprobs, source.vocab_size),
        prompt_logprobs=prompt_logprobs,
        allowed_token_ids=pack(allowed),
        bad_words=bad_words,
        **chosen,
    )


def _spellings(words: list[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens after a space than at the start of a line."""
    texts = (space + word.lstrip() for word in words for space in ("", " "))
    return tuple(dict.fromkeys(filter(None, (tuple(tokenizer.encode(text)) for text in texts))))
