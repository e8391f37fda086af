"""Constrains replies to llguidance grammars."""

import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import (
    allocate_token_bitmask,
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)
from numpy.typing import NDArray

from baton.loading.source import ModelSource
from baton.loading.vocabulary import read_tiktoken

# Compiled grammars are kept up to both of these. A running reply has a copy of its own.
KEPT_GRAMMARS = 256
KEPT_CHARS = 2**23
_PAST_REASONING = "</think>\n\n"  # where the part of a grammar that a client wrote may begin
# A slice is a set of tokens that llguidance allows at once where the grammar takes all of them.
# It tries every other token byte by byte. Its own slices of a string's text stop at 10 and 30
# characters, so it would try most of the vocabulary near the end of a string with a `maxLength`.
# Slices change no mask. Shorter ones than these save nothing, and each costs memory and start time.
_STRING_LENGTHS = (4, 5, 6, 7, 8, 9, 12, 16)
_SLICES = LLTokenizer.json_slices() + [rf'[^"\\\x00-\x1F\x7F]{{1,{n}}}' for n in _STRING_LENGTHS]


class Grammars:
    def __init__(self, source: ModelSource) -> None:
        # Not left to the first grammar: it holds the GIL, for seconds with a large vocabulary.
        self._tokenizer = _load_tokenizer(source)
        self.vocab_size = source.vocab_size
        self._kept: dict[str, LLMatcher | str] = {}  # the longest unused first
        self._keeping = threading.Lock()

    def has(self, grammar: str) -> bool:
        return grammar in self._kept

    def compile(self, grammar: str) -> LLMatcher | str:
        """A matcher to copy, or why there is none. Slow for a new one, and safe on any thread."""
        compiled = self._kept.get(grammar) or self._compile(grammar)
        with self._keeping:
            self._kept.pop(grammar, None)
            self._kept[grammar] = compiled
            while len(self._kept) > KEPT_GRAMMARS or sum(map(len, self._kept)) > KEPT_CHARS:
                del self._kept[next(iter(self._kept))]
        return compiled

    def masks(self, walks: list[tuple["Constraint", Sequence[int]]]) -> NDArray[np.int32]:
        """One bit for each token that is allowed next, and again after each of the drafts.

        The masks that follow a draft which is not allowed mean nothing.
        """
        assert isinstance(self._tokenizer, LLTokenizer)
        ends, row = set(self._tokenizer.eos_tokens), 0
        plain, drafted = [], []
        for constraint, drafts in walks:
            # The library would leave the tokens after a reply's end without a mask.
            if drafts and ends.isdisjoint(drafts) and constraint.rewinds:
                drafted.append((constraint.matcher, row, list(drafts)))
            else:
                plain += [(constraint.after(drafts[:n]), row + n) for n in range(len(drafts) + 1)]
            row += 1 + len(drafts)
        masks = allocate_token_bitmask(row, self.vocab_size)
        if plain:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if drafted:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, masks)
        return masks

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _compile(self, grammar: str) -> LLMatcher | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        # A verbose error would quote the reply, and errors reach the logs.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        # The first masks can cost far more than later ones, and show a grammar that is too wide.
        # So that no step meets that once for each choice, a copy goes on to the first free token.
        matcher.compute_bitmask()
        ahead = matcher.deep_copy()
        ahead.try_consume_tokens(self._tokenizer.tokenize_str(_PAST_REASONING, parse_special=True))
        ahead.consume_tokens(ahead.compute_ff_tokens())
        ahead.compute_bitmask()
        return ahead.get_error() if ahead.is_error() else matcher


def _load_tokenizer(source: ModelSource) -> LLTokenizer | str:
    """Or why there is none, which is no reason not to serve requests without a grammar."""
    try:
        tiktoken, path = read_tiktoken(source.folder), source.folder / "tokenizer.json"
        text = tiktoken.tokenizer_json() if tiktoken else path.read_text(encoding="utf-8")
        return LLTokenizer(text, source.vocab_size, list(source.eos_tokens) or None, _SLICES)
    except (OSError, ValueError) as error:
        return f"grammars need the model's tokenizer.json: {error}"


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, compiled: LLMatcher, after: int | None) -> None:
        self.matcher = compiled.deep_copy()
        self._after = after

    @property
    def active(self) -> bool:
        return self._after is None

    @cached_property
    def rewinds(self) -> bool:
        """Whether its matcher can take a token back. One with `stop` or `max_tokens` cannot."""
        trial = self.matcher.deep_copy()
        allowed = np.frombuffer(trial.compute_logit_bias(), np.uint8)
        return trial.consume_token(int(allowed.argmax())) and trial.rollback(1)

    def free_tokens(self, drafts: Sequence[int]) -> int | None:
        """How many of the drafts come before the grammar begins, unless it still has not."""
        if self._after is None:
            return 0
        return drafts.index(self._after) + 1 if self._after in drafts else None

    def after(self, drafts: Sequence[int]) -> LLMatcher:
        if not drafts:
            return self.matcher
        ahead = self.matcher.deep_copy()
        ahead.consume_tokens(list(drafts))
        return ahead

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.active:
                self.matcher.consume_token(token)
            elif token == self._after:
                self._after = None
