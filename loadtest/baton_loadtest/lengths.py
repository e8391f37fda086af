"""A count that is fixed or drawn at random."""

import math
import re
from dataclasses import dataclass
from random import Random
from typing import Self

from baton.errors import SetupError

MAX_LENGTH = 10_000_000
MAX_SIGMAS = 3  # a lognormal's far tail would pass any context limit


@dataclass(frozen=True)
class Lengths:
    low: int  # with a sigma, the median
    high: int
    sigma: float = 0.0

    @classmethod
    def parse(cls, name: str, text: str) -> Self:
        lengths, spelling = None, text.strip().lower()
        if found := re.fullmatch(r"(\d{1,9})(?:\.0)?(?: *(?:\.\.|-) *(\d{1,9}))?", spelling):
            lengths = cls(int(found[1]), int(found[2] or found[1]))
        elif found := re.fullmatch(r"lognormal *\( *(\d{1,9}) *, *([0-2]?\.?\d+) *\)", spelling):
            lengths = cls(int(found[1]), int(found[1]), float(found[2]))
        if not lengths or not 1 <= lengths.low <= lengths.high <= MAX_LENGTH or lengths.sigma > 3:
            raise SetupError(
                f"{name} is {text!r}: write N, LOW..HIGH or lognormal(MEDIAN,SIGMA), with counts "
                f"from 1 to {MAX_LENGTH} and SIGMA at most 3."
            )
        return lengths

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2 * math.exp(self.sigma**2 / 2)

    def draw(self, rng: Random) -> int:
        if not self.sigma:
            return rng.randint(self.low, self.high)
        spread = math.exp(self.sigma * min(rng.gauss(), MAX_SIGMAS))
        return min(max(round(self.low * spread), 1), MAX_LENGTH)
