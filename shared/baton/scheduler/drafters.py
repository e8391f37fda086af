"""Where drafts come from. A wrong one costs time, and never changes a reply."""

from typing import Protocol

import numpy as np

from baton.scheduler.sequence import Sequence
from baton.scheduler.step import NO_DRAFTS, Drafts

CANDIDATES = 32  # of a lookup's shortest matches, the latest so many are compared further


class Drafter(Protocol):
    def offer(self, sequence: Sequence, position: int, most: int) -> Drafts:
        """Guesses at the tokens after `position`, which itself may not be sampled yet."""


class HeadDrafter:
    """The model's draft head, which chooses the tokens on the device as the step begins."""

    def offer(self, sequence: Sequence, position: int, most: int) -> Drafts:
        return Drafts(most)


class Lookup:
    """Guesses that a sequence goes on as it did where its last tokens came before.

    The tokens of a step in flight are unknown, so it guesses those too, and drafts what follows:
    that step will give one token, and one more for each of its drafts that the guess agrees with.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = longest

    def offer(self, sequence: Sequence, position: int, most: int) -> Drafts:
        tokens, length, back = sequence.tokens, self._longest, sequence.repeats_from
        if not back or tokens[-length:] != tokens[-length - back : -back]:
            length, back = self._search(sequence)
            sequence.repeats_from = back
        if not back:
            return NO_DRAFTS
        unknown = int(position >= len(tokens))
        for draft in sequence.guessed[: max(position - len(tokens), 0)]:
            if draft != tokens[(unknown - 1) % back - back]:
                break
            unknown += 1
        guesses = [tokens[(unknown + ahead) % back - back] for ahead in range(most)]
        if min(guesses) < 0:  # an image's
            return NO_DRAFTS
        sequence.guessed = tuple(guesses)
        return Drafts(most, sequence.guessed, kind=(length, unknown > 1))

    def _search(self, sequence: Sequence) -> tuple[int, int]:
        """The longest earlier match of the last tokens, and how far back its latest copy is."""
        tokens, least = np.frombuffer(sequence.tokens, np.int32), self._shortest - 1
        ends = (tokens[least:-1] == tokens[-1]).nonzero()[0] + least
        for before in range(1, self._shortest):
            ends = ends[tokens[ends - before] == tokens[-1 - before]] if len(ends) else ends
        if not len(ends):
            return 0, 0
        ends = ends[: -CANDIDATES - 1 : -1]
        offsets = np.arange(min(self._longest, len(tokens)))
        places = ends[:, None] - offsets
        lengths = ((tokens[places] == tokens[-1 - offsets]) & (places >= 0)).cumprod(1).sum(1)
        best = lengths.argmax()
        return int(lengths[best]), len(tokens) - 1 - int(ends[best])
