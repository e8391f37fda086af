"""How many drafts a step gets: as many as give the most tokens for its time, which may be none."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from baton.scheduler.drafters import Drafter
from baton.scheduler.step import MAX_STOP_TOKENS, NO_DRAFTS, Decode, Drafts

REMEMBERED = 0.99  # of what is known of acceptance, after each step


class DraftCosts(NamedTuple):
    """What drafts add to a step's time, as a share of its time without them, by its rows."""

    rows: tuple[int, ...] = (1,)
    first: tuple[float, ...] = (0.0,)  # one draft for every row
    further: tuple[float, ...] = (0.0,)  # each one more

    def at(self, rows: int) -> tuple[float, float]:
        first, further = (np.interp(rows, self.rows, each) for each in (self.first, self.further))
        return float(first), float(further)


@dataclass(slots=True)
class Tally:
    """It starts out hopeful and becomes so again unless it is fed, so drafts are tried anew."""

    tried: float = 0.0
    accepted: float = 0.0

    @property
    def chance(self) -> float:
        return (self.accepted + 1) / (self.tried + 1)


class Drafting:
    def __init__(
        self, drafter: Drafter, most: int, budget: int, synthetic_chance: float | None = None
    ) -> None:
        """A row has at most `most` drafts, and a step `budget`."""
        self.drafter = drafter
        self.most = most
        self.budget = budget
        self.costs = DraftCosts()
        self.drafted = 0
        self.accepted = 0
        self._synthetic_chance = synthetic_chance
        self._random = random.Random(0)
        # By kind: of first drafts, and of those that follow an accepted one.
        self._tallies = defaultdict[Hashable, tuple[Tally, Tally]](lambda: (Tally(), Tally()))

    def choose(self, decodes: list[Decode]) -> list[Drafts]:
        """For each row of a step."""
        for tallies in self._tallies.values():
            for tally in tallies:
                tally.tried *= REMEMBERED
                tally.accepted *= REMEMBERED
        offers = [self._offer(decode) for decode in decodes]
        depths = self._depths(offers)
        return [self._take(offer, min(offer.length, depths[offer.kind])) for offer in offers]

    def learn(self, drafts: Drafts, accepted: int) -> None:
        self.drafted += drafts.length
        self.accepted += accepted
        first, further = self._tallies[drafts.kind]
        first.tried += 1
        if accepted:
            first.accepted += 1
            further.tried += min(accepted, drafts.length - 1)
            further.accepted += accepted - 1

    def _offer(self, decode: Decode) -> Drafts:
        job = decode.sequence.job
        # Even with every draft accepted, here and in flight, the reply keeps to its length.
        most = min(self.most, job.prompt_len + job.sampling.max_tokens - decode.position - 2)
        if most < 1 or len(job.sampling.stop_tokens) > MAX_STOP_TOKENS:
            return NO_DRAFTS
        return self.drafter.offer(decode.sequence, decode.position, most)

    def _depths(self, offers: list[Drafts]) -> Counter[Hashable]:
        """For each kind, how many drafts to take. The likeliest come first, while they pay."""
        reaching = Counter[tuple[Hashable, int]]()
        for (kind, count), rows in Counter((each.kind, each.length) for each in offers).items():
            for depth in range(1, count + 1):
                reaching[kind, depth] += rows
        ranked = []
        for (kind, depth), rows in reaching.items():
            first, further = self._tallies[kind]
            ranked.append((first.chance * further.chance ** (depth - 1), depth, rows, kind))
        ranked.sort(key=lambda each: (-each[0], each[1]))

        first_cost, further_cost = self.costs.at(len(offers))
        expected = best = float(len(offers))
        drafts = taken = 0
        for number, (chance, _, rows, _) in enumerate(ranked, 1):
            expected, drafts = expected + chance * rows, drafts + rows
            time = 1 + first_cost + further_cost * max(drafts / len(offers) - 1, 0)
            if drafts <= self.budget and expected / time > best:
                best, taken = expected / time, number
        return Counter(kind for _, _, _, kind in ranked[:taken])

    def _take(self, offer: Drafts, count: int) -> Drafts:
        if self._synthetic_chance is None:
            return offer.first(count)
        forced = 0
        while forced < count and self._random.random() < self._synthetic_chance:
            forced += 1
        return Drafts(count, offer.tokens[:count], offer.kind, forced)
