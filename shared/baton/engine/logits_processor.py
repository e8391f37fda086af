"""Changes that requests ask for in their logits: biases, penalties, barred tokens and grammars."""

import copy
from array import array
from collections import abc
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from baton.engine.grammar import Constraint, Grammars
from baton.engine.staging import upload
from baton.engine.token_rules import (
    BadWords,
    Entries,
    ReplyPenalties,
    allowed_tokens,
    bad_words,
    check_tokens,
    logit_bias,
    uniform,
)
from baton.protocol.messages import Job, Logprobs, Sampling
from baton.protocol.thinking import Thinking
from baton.protocol.tokens import cut, unpack
from baton.scheduler.sequence import Sequence

# Up to this many, a request's entries join the other rows' on the host, which saves launches.
COPIED_ENTRIES = 2**14
# As a token's logit, it outweighs any other at any temperature, but yields to a mask.
_FORCING_LOGIT = 1e5


T = TypeVar("T")
_shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class LogitsProcessor:
    """The sampler's notes on one sequence. A handoff sends none: its tokens rebuild them.

    Making one is slow if the job `changes_logits`, and safe on any thread.
    """

    def __init__(self, job: Job, grammars: Grammars) -> None:
        sampling = job.sampling
        self.prompt_logprobs: list[Logprobs] = []
        self.error: str | None = None
        self.any = changes_logits(sampling)
        self.bias: Entries | None = None
        self.stops: Entries | None = None  # which `min_tokens` bars
        self.prompt_penalty: Entries | None = None
        self.penalties: ReplyPenalties | None = None
        self.constraint: Constraint | None = None
        self.allowed: Entries | None = None
        self.bad_words: BadWords | None = None
        self.thinking: Thinking | None = None
        try:
            self._build_token_rules(job, grammars.vocab_size)
        except ValueError as error:
            self.error = str(error)
        if sampling.min_tokens:
            self.stops = _once(job, "stops", lambda: uniform(sampling.stop_tokens, -np.inf))
        if repeats := sampling.repetition_penalty != 1:
            prompt = cut(job.tokens, 0, job.prompt_len)
            tokens = np.frombuffer(prompt, np.int32)
            self.prompt_penalty = _once(
                job, prompt, lambda: uniform(tokens, sampling.repetition_penalty)
            )
        if repeats or sampling.presence_penalty or sampling.frequency_penalty:
            self.penalties = ReplyPenalties(sampling)
        if sampling.grammar is not None:
            compiled = grammars.compile(sampling.grammar)
            if isinstance(compiled, str):
                self.error = compiled
            else:
                self.constraint = Constraint(compiled, sampling.grammar_after)
        self._seen = job.prompt_len
        if self.any:
            self.catch_up(unpack(job.tokens))

    def _build_token_rules(self, job: Job, vocab: int) -> None:
        """One bad index on a GPU would end every stream, so each rule's tokens are checked."""
        sampling = job.sampling
        if sampling.logit_bias:
            self.bias = _once(job, "bias", lambda: logit_bias(sampling, vocab))
        if sampling.allowed_token_ids:
            self.allowed = _once(job, "allowed", lambda: allowed_tokens(sampling, vocab))
        if sampling.bad_words:
            self.bad_words = _once(job, "bad words", lambda: bad_words(sampling, vocab))
        if budget := sampling.thinking_budget:
            check_tokens("thinking_budget", [budget.closer], vocab)
            self.thinking = Thinking(budget)

    def catch_up(self, tokens: "array[int]") -> None:
        new, self._seen = tokens[self._seen :], len(tokens)
        if self.penalties:
            self.penalties.advance(new)
        if self.constraint:
            self.constraint.advance(new)
        if self.thinking:
            self.thinking.advance(new)

    def closer(self, drafts: abc.Sequence[int]) -> Entries | None:
        """The token that ends the reasoning, if that is due after `drafts`."""
        if not (thinking := copy.copy(self.thinking)):
            return None
        thinking.advance(drafts)
        return uniform([thinking.budget.closer], _FORCING_LOGIT) if thinking.must_close else None


def changes_logits(sampling: Sampling) -> bool:
    shifts = sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias
    bars = sampling.min_tokens or sampling.grammar is not None
    words = sampling.allowed_token_ids or sampling.bad_words or sampling.thinking_budget
    return bool(shifts or bars or words or sampling.repetition_penalty != 1)


def process_logits(
    logits: Tensor, rows: dict[int, tuple[Sequence, abc.Sequence[int]]], grammars: Grammars
) -> None:
    """Change `logits` in place: each sequence's row, and the one that follows for each draft.

    The sequences' own tokens must all be confirmed.
    """
    vocab, flat = logits.shape[1], logits.view(-1)
    replied = []
    scaled: list[tuple[int, Entries]] = []
    biased: list[tuple[int, Entries]] = []
    forced: list[tuple[int, Entries]] = []
    barred: list[tuple[int, Entries]] = []
    limited: list[tuple[int, Entries]] = []
    for sequence, _ in rows.values():
        sequence.processor.catch_up(sequence.tokens)
    for row, sequence, drafts in _each_row(rows):
        processor: LogitsProcessor = sequence.processor
        if processor.penalties:
            tokens, scales, shifts = processor.penalties.columns(drafts)
            replied.append((tokens + row * vocab, scales, shifts))
        if processor.prompt_penalty:
            scaled.append((row, processor.prompt_penalty))
        if processor.bias:
            biased.append((row, processor.bias))
        if processor.stops and sequence.generated + len(drafts) < sequence.job.sampling.min_tokens:
            barred.append((row, processor.stops))
        if processor.bad_words:
            barred += [(row, entries) for entries in processor.bad_words.barred(sequence, drafts)]
        if processor.allowed:
            limited.append((row, processor.allowed))
        if closer := processor.closer(drafts):
            forced.append((row, closer))

    if replied:
        columns = zip(*replied, strict=True)
        places, factors, terms = (upload(np.concatenate(each), flat.device) for each in columns)
        # From the model's own logits, so that a token of both prompt and reply is scaled once.
        penalized = _scaled(flat[places], factors) + terms
        for at, values in _on_device(scaled, logits):
            flat[at] = _scaled(flat[at], values)
        flat[places] = penalized
    for at, values in _on_device(biased, logits):
        flat[at] += values
    for at, values in chain(_on_device(forced, logits), _on_device(barred, logits)):
        flat[at] = values
    if limited:
        kept = [(at, flat[at]) for at, _ in _on_device(limited, logits)]
        logits.index_fill_(0, upload(np.array([row for row, _ in limited]), flat.device), -np.inf)
        for at, values in kept:
            flat[at] = values
    _apply_grammars(logits, rows, grammars)


def _each_row(
    rows: dict[int, tuple[Sequence, abc.Sequence[int]]],
) -> Iterator[tuple[int, Sequence, abc.Sequence[int]]]:
    """With the drafts that come before it."""
    for first, (sequence, drafts) in rows.items():
        for nth in range(1 + len(drafts)):
            yield first + nth, sequence, drafts[:nth]


def _apply_grammars(
    logits: Tensor, rows: dict[int, tuple[Sequence, abc.Sequence[int]]], grammars: Grammars
) -> None:
    masked: list[int] = []
    walks = []
    for first, (sequence, drafts) in rows.items():
        constraint = sequence.processor.constraint
        if constraint and (free := constraint.free_tokens(drafts)) is not None:
            masked += range(first + free, first + len(drafts) + 1)
            walks.append((constraint, drafts[free:]))
    if not masked:
        return
    masks = upload(grammars.masks(walks).view(np.uint8), logits.device)
    bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
    allowed = (masks[:, :, None] >> bits & 1).view(torch.bool).flatten(1)[:, : logits.shape[1]]
    at = upload(np.array(masked), logits.device)
    logits[at] = torch.where(allowed, logits[at], -torch.inf)
    for sequence, _ in rows.values():
        if (constraint := sequence.processor.constraint) and constraint.matcher.is_error():
            sequence.processor.error = f"the grammar failed: {constraint.matcher.get_error()}"


def _scaled(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def _on_device(rows: list[tuple[int, Entries]], logits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Indices into the flat logits, with their values. Large entries go up once for all rows."""
    starts: dict[Entries, list[int]] = {}
    for row, entries in rows:
        starts.setdefault(entries, []).append(row * logits.shape[1])
    copied = []
    for entries, own in starts.items():
        if len(own) * len(entries.tokens) <= COPIED_ENTRIES:
            copied += [(entries.tokens + start, entries.values) for start in own]
        else:
            parts = np.array(own), entries.tokens, entries.values
            first, tokens, values = (upload(part, logits.device) for part in parts)
            yield first[:, None] + tokens, values
    if copied:
        at, values = (upload(np.concatenate(c), logits.device) for c in zip(*copied, strict=True))
        yield at, values


def _once(job: Job, what: Hashable, build: Callable[[], T]) -> T:
    """Built for the first choice of a request, and kept while any of them needs it."""
    if not job.group:
        return build()
    key = job.group, what
    return _shared.get(key) or _shared.setdefault(key, build())
