"""Which heads each rank of a worker holds."""

from collections.abc import Iterable
from dataclasses import dataclass

from baton.errors import SetupError

Span = range  # of indices along one axis of a tensor


@dataclass(frozen=True)
class Part:
    """A run of heads along one axis of a tensor. A rank holds a head whole or not at all."""

    heads: int
    width: int = 1

    @property
    def size(self) -> int:
        return self.heads * self.width


@dataclass(frozen=True)
class Rank:
    index: int = 0
    degree: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def all(self) -> list["Rank"]:
        return [Rank(index, self.degree) for index in range(self.degree)]

    def holds(self, heads: int) -> range:
        """With fewer heads than ranks, neighbouring ranks each keep a copy of the same one."""
        first = self.index * heads // self.degree
        return range(first, first + max(heads // self.degree, 1))

    def count(self, heads: int, what: str, copies: bool = False) -> int:
        """How many it holds. `copies` allows fewer heads than ranks."""
        if heads % self.degree and (not copies or self.degree % heads):
            fitting = "divides that, or is a multiple of it" if copies else "divides that"
            raise SetupError(
                f"--tensor-parallel-size {self.degree} does not suit the model's {heads} {what}: "
                f"choose a size that {fitting}."
            )
        return len(self.holds(heads))

    def spans(self, parts: Iterable[Part]) -> list[Span]:
        """Its share of each part, where the parts lie side by side."""
        spans, offset = [], 0
        for part in parts:
            held = self.holds(part.heads)
            spans.append(range(offset + held.start * part.width, offset + held.stop * part.width))
            offset += part.size
        return spans
