"""vLLM's `prompt_logprobs`: for each token of a prompt, itself and its likeliest alternatives."""

from typing import Any

from msgspec import Raw

from baton.protocol.messages import Logprobs
from baton.protocol.tokens import unpack
from baton_router.api.body import check_limit
from baton_router.api.choices import ChoicesBody, finite
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode
from baton_router.api.options import ApiOptions
from baton_router.text.tokenizer import Tokenizer

PARAM = "prompt_logprobs"


def check_request(body: ChoicesBody, options: ApiOptions) -> None:
    if body.prompt_logprobs is None:
        return
    if body.stream:
        raise ApiError(PARAM, "a stream has no place for them: set `stream` to false.")
    check_limit(PARAM, body.prompt_logprobs, "alternatives", options.max_logprobs, "--max-logprobs")


def check_size(param: str, tokens: int, alternatives: int | None, options: ApiOptions) -> None:
    """Of prompt tokens that a reply repeats, scored unless `alternatives` is None."""
    size = tokens * (1 if alternatives is None else 1 + max(alternatives, 1))
    unit = "repeated tokens and logprobs"
    check_limit(param, size, unit, options.max_echo_tokens, "--max-echo-tokens")


def encoded(prompt: bytes, scores: list[Logprobs], most: int, tokenizer: Tokenizer) -> Raw:
    """A token at a time, so that no call holds the GIL for long. Call it in a lane."""

    def entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        text = tokenizer.spell(token).decode(errors="replace")
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": text}

    positions = [b"null"]  # nothing predicts the first
    for token, score in zip(unpack(prompt)[1:], scores, strict=True):
        ranked = {token: entry(token, score.logprob, score.rank or None)}
        top = zip(score.top_tokens[:most], score.top_logprobs, strict=False)
        for rank, (other, logprob) in enumerate(top, 1):
            ranked[other] = entry(other, logprob, rank)
        positions.append(encode(ranked))
    return Raw(b"[%b]" % b",".join(positions))
