"""Reads a rank's share of a checkpoint's weights, straight to its device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
import xxhash
from torch import Tensor

from baton.kernels.matrix import Matrix, join
from baton.loading.formats import PACKED_NAMES, Module, Shape, rounded, stored_quantized
from baton.loading.schemes import Format, Scheme
from baton.loading.tensors import FLOATS, StoredTensors
from baton.parallel.rank import Part, Rank, Span

log = logging.getLogger(__name__)

DUMMY_STD = 0.02
PIECE = 1 << 24  # weights that are rounded or repacked at once, which bounds the working memory

Watcher = Callable[["Weights", str, Shape], None]  # is told of each quantized module that is read


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix, such as a layer's."""

    stored: StoredTensors | None  # None makes random ones
    device: torch.device
    dtype: torch.dtype
    rank: Rank
    scheme: Scheme | None = None  # the checkpoint's own
    rounding: Scheme | None = None  # for plain matrices, as they load
    fp8_pages: bool = False
    watcher: Watcher | None = None
    row_tokens: int = 1  # the most in a decode row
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

    def unrounded(self) -> "Weights":
        """For matrices that are small or sensitive: they stay as the checkpoint has them."""
        return replace(self, rounding=None)

    def __contains__(self, name: str) -> bool:
        return self.stored is not None and self.prefix + name in self.stored

    def leave_out(self) -> None:
        """All under this prefix is known to change no reply, and may stay unread."""
        if self.stored and (names := [n for n in self.stored if n.startswith(self.prefix)]):
            log.info("Not loaded: %s*", self.prefix)
            for name in names:
                self.stored.discard(name)

    def has_matrix(self, module: str) -> bool:
        return module in self or any(f"{module}.{end}" in self for end in ("weight", *PACKED_NAMES))

    def scalar(self, *names: str) -> float | None:
        """The first of these that the checkpoint has."""
        for name in names:
            if self.stored and name in self:
                shape = (1,) * len(self.stored.shape(self.prefix + name))
                return float(self.stored.read(self.prefix + name, shape, FLOATS, ()))
        return None

    def tensor(self, name: str, *shape: int, rows: Sequence[Span] | None = None) -> Tensor:
        """A small tensor, in float32."""
        return self._read(name, shape, torch.float32, rows)

    def share(self, name: str, parts: Sequence[Part], *rest: int) -> Tensor:
        """This rank's heads of a small tensor, along whose first axis `parts` lie side by side."""
        length = sum(part.size for part in parts)
        return self.tensor(name, length, *rest, rows=self.rank.spans(parts))

    def table(self, name: str, *shape: int, rows: Sequence[Span] | None = None) -> Tensor:
        """In the model's dtype."""
        return self._read(name, shape, self.dtype, rows)

    def matrix(
        self,
        module: str,
        shape: Shape,
        rows: Sequence[Span] | None = None,
        columns: Span | None = None,
    ) -> Matrix:
        """Some rows and columns of a module's matrix, which is `shape` as a whole."""
        name, quantized = module if module in self else f"{module}.weight", None
        rows, full = rows or [range(shape[0])], self.prefix + module
        columns = range(shape[1]) if columns is None else columns
        if not (any(rows) and columns):
            self.matrix(
                module, shape, [range(1)]
            )  # so that its tensors are checked, and count as read
            size = sum(map(len, rows)), len(columns)
            return Matrix(torch.empty(size, dtype=self.dtype, device=self.device))
        if self.stored:
            tensors = Module(self.stored, full, self.prefix + name, self.stacked, self.device)
            quantized = stored_quantized(tensors, shape, self.scheme)
        if not quantized and self.rounding and (form := self.rounding.format_of(full)):
            if self.device.type == "meta":
                return _sized(shape, form, tuple(rows), columns)
            read = self._reader(name, shape, self.dtype)
            quantized = rounded(full, shape, form, lambda *spans: read(*spans).to(self.device))
        if not quantized:
            return Matrix(self._read(name, shape, self.dtype, rows, columns))
        step = max(PIECE // shape[1] // 128, 1) * 128
        pieces = [span[at : at + step] for span in rows for at in range(0, len(span), step)]
        if self.watcher:
            self.watcher(self, module, shape)
        return join([quantized.cut(piece, columns) for piece in pieces])

    def _read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        rows: Sequence[Span] | None = None,
        *columns: Span,
    ) -> Tensor:
        read = self._reader(name, shape, dtype)
        parts = [read(span, *columns) for span in rows or [range(shape[0])]]
        lengths = [len(part) for part in parts]
        out = torch.empty((sum(lengths), *parts[0].shape[1:]), dtype=dtype, device=self.device)
        for own, part in zip(out.split(lengths), parts, strict=True):
            own.copy_(part)
        return out

    def _reader(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Callable[..., Tensor]:
        """Of a plain tensor: it takes a span for each of the first axes."""
        name, stored = self.prefix + name, self.stored
        if stored:
            return lambda *spans: stored.read(name, shape, FLOATS, spans, self.stacked)
        whole = self._random(f"{name}{self.stacked or ''}", shape, dtype)
        return lambda *spans: whole[tuple(slice(span.start, span.stop) for span in spans)]

    def _random(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Seeded by name, so that every worker makes the same weights."""
        tensor = torch.empty(shape, device=self.device, dtype=dtype)
        if tensor.is_meta:
            return tensor
        seed = torch.Generator(self.device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        return tensor.normal_(std=DUMMY_STD, generator=seed)


@cache
def _sized(shape: Shape, form: Format, rows: tuple[Span, ...], columns: Span) -> Matrix:
    """On the meta device, whose operations are too slow to repeat for every layer."""
    whole = rounded("", shape, form, lambda *spans: torch.empty(*map(len, spans), device="meta"))
    return join([whole.cut(span, columns) for span in rows])
