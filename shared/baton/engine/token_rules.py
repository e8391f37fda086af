"""A request's penalties, biases and barred tokens, as lists of tokens with a value for each.

They stay on the host. `logits_processor` applies them to a step's logits.
"""

from array import array
from collections import abc
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.protocol.messages import Sampling
from baton.protocol.tokens import unpack
from baton.scheduler.sequence import Sequence


@dataclass(eq=False)
class Entries:
    """A value for each of some tokens, no token twice. A request's choices share one of these."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float32]


class ReplyPenalties:
    """The tokens of a reply so far, and what is added to each one's logit for having come."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._index: dict[int, int] = {}
        self._tokens = array("q")
        self._shifts = array("f")

    def advance(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token not in self._index:
                self._index[token] = len(self._tokens)
                self._tokens.append(token)
                self._shifts.append(-self._sampling.presence_penalty)
            self._shifts[self._index[token]] -= self._sampling.frequency_penalty

    def columns(self, drafts: abc.Sequence[int]) -> tuple[NDArray[Any], ...]:
        """Tokens, scales and shifts, as if the reply had gone on with `drafts`."""
        new = [token for token in dict.fromkeys(drafts) if token not in self._index]
        tokens = self._tokens + array("q", new)
        shifts = self._shifts + array("f", [-self._sampling.presence_penalty] * len(new))
        for token in drafts:
            at = len(self._tokens) + new.index(token) if token in new else self._index[token]
            shifts[at] -= self._sampling.frequency_penalty
        scales = np.full(len(tokens), self._sampling.repetition_penalty, np.float32)
        return np.array(tokens), scales, np.array(shifts)


class BadWords:
    """A word's last token is barred wherever the reply ends in the tokens before it."""

    def __init__(self, words: tuple[tuple[int, ...], ...]) -> None:
        lasts: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            lasts.setdefault(word[:-1], []).append(word[-1])
        self._barred = {start: uniform(tokens, -np.inf) for start, tokens in lasts.items()}
        self._lengths = sorted(set(map(len, lasts)))

    def barred(self, sequence: Sequence, drafts: abc.Sequence[int]) -> list[Entries]:
        tokens = (*sequence.tokens[-self._lengths[-1] - 1 :], *drafts)
        generated = sequence.generated + len(drafts)
        ends = (tokens[len(tokens) - n :] for n in self._lengths if n <= generated)
        return [self._barred[end] for end in ends if end in self._barred]


def logit_bias(sampling: Sampling, vocab: int) -> Entries:
    bias = sampling.logit_bias
    check_tokens("logit_bias", bias, vocab)
    return Entries(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))


def allowed_tokens(sampling: Sampling, vocab: int) -> Entries:
    tokens = unpack(sampling.allowed_token_ids)
    check_tokens("allowed_token_ids", tokens, vocab)
    return uniform(tokens, 0)


def bad_words(sampling: Sampling, vocab: int) -> BadWords:
    for word in sampling.bad_words:
        check_tokens("bad_words", word, vocab)
    return BadWords(sampling.bad_words)


def check_tokens(name: str, tokens: Collection[int], vocab: int) -> None:
    if not tokens or min(tokens) < 0 or max(tokens) >= vocab:
        raise ValueError(f"{name} has a token outside the vocabulary of {vocab}")


def uniform(tokens: Any, value: float) -> Entries:
    unique = np.unique(np.array(tokens, np.int64))
    unique = unique[unique >= 0]  # an image's are negative
    return Entries(unique, np.full(len(unique), value, np.float32))
