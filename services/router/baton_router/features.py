"""Keeps a job from a worker that is too old for it, which would skip the fields that it lacks.

A thinking budget is the exception, because agents send one with every request and seldom reach it.
Any worker may run such a reply as far as the budget, and only the rest needs a newer one.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from baton.protocol.messages import FEATURES, Sampling, ThinkingBudget
from baton.protocol.thinking import Thinking

_BUDGET = "thinking_budget"


def holding(digest: str) -> str:
    """A LoRA adapter counts as a feature of the workers that hold it."""
    return f"adapter {digest}"


def used(sampling: Sampling) -> frozenset[str]:
    return frozenset(name for name in FEATURES if getattr(sampling, name))


def required(sampling: Sampling, generated: Sequence[int]) -> frozenset[str]:
    """What a worker must know to go on with this reply."""
    budget = sampling.thinking_budget
    if budget and (len(generated) < budget.tokens or _is_over(budget, generated)):
        return used(sampling) - {_BUDGET}
    return used(sampling)


def fitted(sampling: Sampling, generated: Sequence[int], known: frozenset[str]) -> Sampling:
    """For workers that know what is `required`. After a lower `max_tokens`, more must follow."""
    budget = sampling.thinking_budget
    if budget is None:
        return sampling
    if _is_over(budget, generated):
        return replace(sampling, thinking_budget=None)
    if _BUDGET in known:
        return sampling
    most = min(sampling.max_tokens, budget.tokens)
    return replace(sampling, thinking_budget=None, max_tokens=most)


def _is_over(budget: ThinkingBudget, generated: Sequence[int]) -> bool:
    thinking = Thinking(budget)
    thinking.advance(generated)
    return thinking.over
