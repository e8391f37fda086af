"""Changes that requests ask for in their logits: biases, penalties, min_tokens and grammars."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.grammar import Constraint, Grammars
from baton.engine.staging import upload
from baton.protocol.messages import Logprobs, Sampling
from baton.scheduler.sequence import Sequence


class Penalties:
    """The tokens whose logits one request changes, as parallel arrays that grow with its reply."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self._sampling = sampling
        repeats = sampling.repetition_penalty != 1
        self._tokens = array("i", {token for token in prompt if token >= 0} if repeats else ())
        self._index = {token: index for index, token in enumerate(self._tokens)}
        self._scale = array("f", [sampling.repetition_penalty]) * len(self._tokens)
        self._shift = array("f", [0.0]) * len(self._tokens)
        self._replied: set[int] = set()
        for token, bias in sampling.logit_bias.items():
            self._shift[self._entry(token)] = bias

    def advance(self, tokens: Iterable[int]) -> None:
        sampling = self._sampling
        for token in tokens:
            index = self._entry(token)
            self._scale[index] = sampling.repetition_penalty
            self._shift[index] -= sampling.frequency_penalty
            if token not in self._replied:
                self._replied.add(token)
                self._shift[index] -= sampling.presence_penalty

    def columns(self) -> tuple[NDArray[Any], ...]:
        return np.array(self._tokens), np.array(self._scale), np.array(self._shift)

    def _entry(self, token: int) -> int:
        if token not in self._index:
            self._index[token] = len(self._tokens)
            self._tokens.append(token)
            self._scale.append(1.0)
            self._shift.append(0.0)
        return self._index[token]


class LogitsProcessor:
    """The sampler's notes on one sequence. A handoff sends none: its tokens rebuild them."""

    def __init__(self, sequence: Sequence, grammars: Grammars) -> None:
        sampling, prompt_len = sequence.job.sampling, sequence.job.prompt_len
        self.prompt_logprobs: list[Logprobs] = []
        self.error: str | None = None
        self.penalties: Penalties | None = None
        self.constraint: Constraint | None = None
        self._seen = prompt_len
        shifts = sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias
        if shifts or sampling.repetition_penalty != 1:
            self.penalties = Penalties(sampling, sequence.tokens[:prompt_len])
        if sampling.grammar is not None:
            compiled = grammars.compile(sampling.grammar)
            if isinstance(compiled, str):
                self.error = compiled
            else:
                self.constraint = Constraint(compiled, sampling.grammar_after)
        self.any = bool(self.penalties or self.constraint or sampling.min_tokens)

    def catch_up(self, sequence: Sequence) -> None:
        tokens, self._seen = sequence.tokens[self._seen :], len(sequence.tokens)
        if self.penalties:
            self.penalties.advance(tokens)
        if self.constraint:
            self.constraint.advance(tokens)


def process_logits(logits: Tensor, rows: dict[int, Sequence], grammars: Grammars) -> None:
    """Change the rows of `logits` in place. Their sequences' tokens must all be confirmed."""
    vocab, flat = logits.shape[1], logits.view(-1)
    changes, banned, constrained = [], [], {}
    for row, sequence in rows.items():
        processor: LogitsProcessor = sequence.processor
        processor.catch_up(sequence)
        if processor.penalties:
            tokens, scale, shift = processor.penalties.columns()
            changes.append((tokens.astype(np.int64) + row * vocab, scale, shift))
        if sequence.generated < sequence.job.sampling.min_tokens:
            banned += [row * vocab + token for token in sequence.job.sampling.stop_tokens]
        if processor.constraint and processor.constraint.active:
            constrained[row] = processor.constraint.matcher

    if changes:
        columns = zip(*changes, strict=True)
        at, scales, shifts = (upload(np.concatenate(column), flat.device) for column in columns)
        values = flat[at]
        flat[at] = torch.where(values > 0, values / scales, values * scales) + shifts
    if banned:
        flat.index_fill_(0, upload(np.array(banned), flat.device), -torch.inf)
    if constrained:
        masks = upload(grammars.masks(list(constrained.values())).view(np.uint8), flat.device)
        bits = torch.arange(8, dtype=torch.uint8, device=flat.device)
        allowed = (masks[:, :, None] >> bits & 1).view(torch.bool).flatten(1)[:, :vocab]
        at = upload(np.array(list(constrained)), flat.device)
        logits[at] = torch.where(allowed, logits[at], -torch.inf)
        for row, matcher in constrained.items():
            if matcher.is_error():
                rows[row].processor.error = f"the grammar failed: {matcher.get_error()}"
