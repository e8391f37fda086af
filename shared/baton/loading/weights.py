"""Reads a rank's share of a checkpoint's weights, straight to its device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from baton.kernels.matrix import Matrix
from baton.loading.tensors import FLOATS, StoredTensors
from baton.parallel.rank import Part, Rank, Span

DUMMY_STD = 0.02


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix, such as a layer's."""

    stored: StoredTensors | None  # None makes random ones
    device: torch.device
    dtype: torch.dtype
    rank: Rank
    prefix: str = ""
    stacked: tuple[int, int] | None = None  # (index, count), where each tensor is a stack

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def at(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def one_of(self, index: int, count: int) -> "Weights":
        """One expert, in a checkpoint that stacks them."""
        return replace(self, stacked=(index, count))

    def __contains__(self, name: str) -> bool:
        return self.stored is not None and self.prefix + name in self.stored

    def tensor(self, name: str, *shape: int, rows: Sequence[Span] | None = None) -> Tensor:
        """A small tensor, in float32."""
        return self._read(name, shape, torch.float32, rows)

    def share(self, name: str, parts: Sequence[Part], *rest: int) -> Tensor:
        """This rank's heads of a small tensor, along whose first axis `parts` lie side by side."""
        length = sum(part.size for part in parts)
        return self.tensor(name, length, *rest, rows=self.rank.spans(parts))

    def table(self, name: str, *shape: int) -> Tensor:
        """In the model's dtype."""
        return self._read(name, shape, self.dtype)

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        rows: Sequence[Span] | None = None,
        columns: Span | None = None,
    ) -> Matrix:
        """Some rows and columns of a module's matrix, which is `shape` as a whole."""
        name = module if module in self else f"{module}.weight"
        return Matrix(self._read(name, shape, self.dtype, rows, columns))

    def _read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        rows: Sequence[Span] | None = None,
        columns: Span | None = None,
    ) -> Tensor:
        name, across = self.prefix + name, (slice(columns.start, columns.stop),) if columns else ()
        indexes = [(slice(span.start, span.stop), *across) for span in rows or [range(shape[0])]]
        if self.stored is None:
            whole = self._random(f"{name}{self.stacked or ''}", shape, dtype)
            parts = [whole[index] for index in indexes]
        else:
            nth, count = (self.stacked[:1], self.stacked[1:]) if self.stacked else ((), ())
            parts = [
                self.stored.read(name, (*count, *shape), FLOATS, (*nth, *index))
                for index in indexes
            ]
        lengths = [len(part) for part in parts]
        out = torch.empty((sum(lengths), *parts[0].shape[1:]), dtype=dtype, device=self.device)
        for own, part in zip(out.split(lengths), parts, strict=True):
            own.copy_(part)
        return out

    def _random(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Seeded by name, so that every worker makes the same weights."""
        tensor = torch.empty(shape, device=self.device, dtype=dtype)
        if tensor.is_meta:
            return tensor
        seed = torch.Generator(self.device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        return tensor.normal_(std=DUMMY_STD, generator=seed)
