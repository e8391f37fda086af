"""What a model keeps per token and per sequence, as data. Nothing that reads it knows the model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from baton.parallel.rank import Part, Rank

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
DTYPE_BYTES |= {"int32": 4, "uint8": 1}
MIN_PAGE_TOKENS = 64
ALIGNMENT = 256

Heads = tuple[tuple[int, int], ...]  # one rank's first and end, in each part of a page and a slot
Arrangement = tuple[Heads, ...]  # of each rank of a worker


@dataclass(frozen=True)
class CacheTensor:
    """`shape` is that of one layer's share: of one entry if paged, of the whole if in the slot."""

    name: str
    dtype: str
    layers: int
    shape: tuple[int, ...]
    tokens_per_entry: int = 1
    parts: tuple[Part, ...] = ()  # what ranks divide among them; with none, each has all of it
    axis: int = 0  # of `shape`, along which the parts lie
    held: tuple[range, ...] = ()  # in a rank's share: which heads of each part

    def shard(self, heads: Iterator[range]) -> "CacheTensor":
        """It takes a range from `heads` for each of its parts."""
        if not self.parts:
            return self
        held, shape = tuple(next(heads) for _ in self.parts), list(self.shape)
        pairs = zip(held, self.parts, strict=True)
        shape[self.axis] = sum(len(own) * part.width for own, part in pairs)
        return replace(self, shape=tuple(shape), held=held)


class HeadRun(NamedTuple):
    """Some heads of one part, side by side in each row of a tensor."""

    heads: range
    start: int  # in the row, in bytes
    width: int  # of a head, in bytes

    def at(self, head: int) -> int:
        return self.start + self.heads.index(head) * self.width


@dataclass(frozen=True)
class Placed:
    """A tensor's place inside one page or one slot."""

    tensor: CacheTensor
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.tensor.dtype]

    @property
    def axis(self) -> int:
        """Of `shape`, along which the heads lie."""
        return len(self.shape) - len(self.tensor.shape) + self.tensor.axis

    @property
    def rows(self) -> int:
        """How many times all its heads lie side by side."""
        return math.prod(self.shape[: self.axis])

    @property
    def runs(self) -> list[HeadRun]:
        """One for each part. A tensor that every rank has whole counts as one head."""
        unit = math.prod(self.shape[self.axis + 1 :]) * DTYPE_BYTES[self.tensor.dtype]
        parts = self.tensor.parts or (Part(1, self.shape[self.axis]),)
        held = self.tensor.held or [range(part.heads) for part in parts]
        runs, start = [], 0
        for heads, part in zip(held, parts, strict=True):
            runs.append(HeadRun(heads, start, part.width * unit))
            start += len(heads) * part.width * unit
        return runs

    @property
    def end(self) -> int:
        return -(-(self.offset + self.nbytes) // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class CacheLayout:
    paged: tuple[CacheTensor, ...] = ()
    slot: tuple[CacheTensor, ...] = ()
    # Per running sequence: updates that are not folded into its slot yet. Never cached or sent.
    journal: tuple[CacheTensor, ...] = ()

    @cached_property
    def page_tokens(self) -> int:
        return math.lcm(MIN_PAGE_TOKENS, *(tensor.tokens_per_entry for tensor in self.paged))

    @cached_property
    def in_page(self) -> list[Placed]:
        return _place(self.paged, self.page_tokens)

    @cached_property
    def in_slot(self) -> list[Placed]:
        return _place(self.slot)

    @cached_property
    def in_journal(self) -> list[Placed]:
        return _place(self.journal)

    @property
    def page_bytes(self) -> int:
        return span(self.in_page)

    @property
    def slot_bytes(self) -> int:
        return span(self.in_slot)

    @property
    def journal_bytes(self) -> int:
        return span(self.in_journal)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    @property
    def parts(self) -> list[Part]:
        """Of a page and a slot."""
        return [part for tensor in self.paged + self.slot for part in tensor.parts]

    def shard(self, rank: Rank) -> "CacheLayout":
        """What that rank keeps."""
        kinds = self.paged, self.slot, self.journal
        heads = (rank.holds(part) for kind in kinds for each in kind for part in each.parts)
        return CacheLayout(*(tuple(each.shard(heads) for each in kind) for kind in kinds))

    def holding(self, heads: Heads) -> "CacheLayout":
        """The page and the slot of a rank, of any worker, that has those heads."""
        ranges, kinds = (range(*ends) for ends in heads), (self.paged, self.slot)
        return CacheLayout(*(tuple(each.shard(ranges) for each in kind) for kind in kinds))

    def arrangement(self, rank: Rank) -> Arrangement:
        """Of that rank's worker."""
        held = ([each.holds(part) for part in self.parts] for each in rank.all())
        return tuple(tuple((own.start, own.stop) for own in ranges) for ranges in held)

    def implied_arrangement(self, degree: int) -> Arrangement:
        """What an older worker, which is told and tells only a degree, takes that to mean."""

        def equal_share(index: int, heads: int) -> tuple[int, int]:
            first = index * heads // degree
            return first, first + max(heads // degree, 1)

        return tuple(
            tuple(equal_share(index, part.heads) for part in self.parts) for index in range(degree)
        )

    def describe(self) -> str:
        """Equal for two layouts exactly when their pages and slots can be exchanged."""
        return " ".join(
            f"{placed.tensor.name}:{placed.tensor.dtype}{list(placed.shape)}"
            for placed in self.in_page + self.in_slot
        )


def union(layers: Iterable[CacheLayout]) -> tuple[CacheLayout, dict[CacheLayout, dict[str, str]]]:
    """A model's layout, from what each layer declares for itself, and each declaration's names.

    Layers that declare the same share its tensors, in order along their `layers` dimension.
    A name that another kind of layer has taken gets a number.
    """
    names: dict[CacheLayout, dict[str, str]] = {}
    kinds: tuple[list[CacheTensor], ...] = [], [], []
    taken = Counter[str]()
    for layout, count in Counter(layers).items():
        own = names[layout] = {}
        for kind, tensors in zip(kinds, (layout.paged, layout.slot, layout.journal), strict=True):
            for tensor in tensors:
                own[tensor.name] = f"{tensor.name}{taken[tensor.name] or ''}"
                taken[tensor.name] += 1
                kind.append(replace(tensor, name=own[tensor.name], layers=count))
    return CacheLayout(*map(tuple, kinds)), names


def span(placed: list[Placed]) -> int:
    """A rank without heads still has a few bytes, so that no pool, copy or write is empty."""
    return max(placed[-1].end, ALIGNMENT) if placed else 0


def _place(tensors: tuple[CacheTensor, ...], page_tokens: int | None = None) -> list[Placed]:
    placed: list[Placed] = []
    for tensor in tensors:
        entries = (page_tokens // tensor.tokens_per_entry,) if page_tokens else ()
        offset = placed[-1].end if placed else 0
        placed.append(Placed(tensor, (tensor.layers, *entries, *tensor.shape), offset))
    return placed
