"""What a model keeps per token and per sequence, as data. Nothing that reads it knows the model."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from baton.parallel.rank import Part, Rank

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "uint8": 1}
MIN_PAGE_TOKENS = 64
ALIGNMENT = 256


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

    def shard(self, degree: int) -> "CacheTensor":
        if not self.parts:
            return self
        rank, shape = Rank(0, degree), list(self.shape)
        parts = tuple(Part(len(rank.holds(part.heads)), part.width) for part in self.parts)
        shape[self.axis] = sum(part.size for part in parts)
        return replace(self, shape=tuple(shape), parts=parts)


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
    def head_bytes(self) -> list[tuple[int, int]]:
        """For each part: its heads, and the bytes of one from that axis on."""
        unit = math.prod(self.shape[self.axis + 1 :]) * DTYPE_BYTES[self.tensor.dtype]
        parts = self.tensor.parts or (Part(1, self.shape[self.axis]),)
        return [(part.heads, part.width * unit) for part in parts]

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

    def shard(self, degree: int) -> "CacheLayout":
        """What each rank of a worker keeps."""
        kinds = self.paged, self.slot, self.journal
        return CacheLayout(*(tuple(each.shard(degree) for each in kind) for kind in kinds))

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
    return placed[-1].end if placed else 0


def _place(tensors: tuple[CacheTensor, ...], page_tokens: int | None = None) -> list[Placed]:
    placed: list[Placed] = []
    for tensor in tensors:
        entries = (page_tokens // tensor.tokens_per_entry,) if page_tokens else ()
        placed.append(Placed(tensor, (tensor.layers, *entries, *tensor.shape), span(placed)))
    return placed
