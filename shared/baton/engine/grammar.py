"""Constrains replies to llguidance grammars."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from baton.loading.source import ModelSource


class Grammars:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        # Not left to the first grammar: it holds the GIL, for seconds with a large vocabulary.
        self._tokenizer = _load_tokenizer(source)
        # Slow, and safe on any thread: call it ahead of the step that needs the result.
        self.compile = lru_cache(maxsize=64)(self._compile)

    def masks(self, matchers: list[LLMatcher]) -> NDArray[np.int32]:
        """One bit for each token that a matcher allows next."""
        masks = allocate_token_bitmask(len(matchers), self._source.vocab_size)
        numbered = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, numbered, masks)
        return masks

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A matcher to copy, or why there is none."""
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        # A verbose error would quote the reply, and errors reach the logs.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return matcher.get_error() if matcher.is_error() else matcher


def _load_tokenizer(source: ModelSource) -> LLTokenizer | str:
    """Or why there is none, which is no reason not to serve requests without a grammar."""
    try:
        text = (source.folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(text, source.vocab_size, list(source.eos_tokens) or None)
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

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.active:
                self.matcher.consume_token(token)
            elif token == self._after:
                self._after = None
