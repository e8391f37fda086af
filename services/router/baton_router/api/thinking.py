"""How much a reply may think."""

from collections.abc import Sequence
from typing import Any

from baton.protocol.messages import ThinkingBudget
from baton_router.api.errors import ApiError
from baton_router.text.parser import END_THINK, THINK
from baton_router.text.tokenizer import Tokenizer

_HEADER_TOKENS = 4  # at the end of a prompt, where a template opens or closes the reasoning


def thinking_variables(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    if effort is None:
        return given
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} | given


def can_limit(tokenizer: Tokenizer) -> bool:
    """Workers see tokens and no text, so each of the tags must be one token."""
    return THINK in tokenizer.added and END_THINK in tokenizer.added


def cannot_limit() -> ApiError:
    problem = f"the model has no tokens for {THINK} and {END_THINK}, so use `max_tokens`."
    return ApiError("thinking_token_budget", problem, code="unsupported_parameter")


def thinking_budget(
    tokens: int, prompt: Sequence[int], continued: bool, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """None if the prompt has ended the reasoning. A `continued` one may be far into it."""
    opener, closer = tokenizer.added[THINK], tokenizer.added[END_THINK]
    end = prompt[0 if continued else -_HEADER_TOKENS :]
    if next((token for token in reversed(end) if token in (opener, closer)), None) == opener:
        return ThinkingBudget(tokens, closer)
    return None if closer in prompt[-_HEADER_TOKENS:] else ThinkingBudget(tokens, closer, opener)
