"""Reads part of a quantized matrix from each published format, into the kernels' own.

A matrix is [N, K], outputs by inputs, and G columns share a 4-bit scale.

    FP8                 weight [N, K], times weight_scale, weight_scale_inv or scale, by block
    MXFP4               weight [N, K/2] of bytes, the low nibble first; scale [N, K/32] in E8M0
    compressed-tensors  weight_packed [N, K/8], weight_scale [N, K/G], weight_zero_point [N/8, K/G]
    GPTQ                qweight [K/8, N], scales [K/G, N], qzeros [K/G, N/8], g_idx [K]
    AWQ                 qweight [K, N/8], scales [K/G, N], qzeros [K/G, N/8]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.matrix import MX_COLUMNS, Matrix, mxfp4, pack, with_zeros
from baton.loading.quantize import quantize
from baton.loading.schemes import Format, Scheme
from baton.loading.tensors import FLOATS, StoredTensors
from baton.parallel.rank import Span

Shape = tuple[int, int]
PACKED_NAMES = "weight_packed", "qweight"
_BYTES, _E8M0 = ("I8", "U8"), "F8_E8M0"
_IN_ORDER = 0, 4, 8, 12, 16, 20, 24, 28  # where a word has each of its eight nibbles
_AWQ_ORDER = 0, 16, 4, 20, 8, 24, 12, 28


@dataclass(frozen=True)
class Module:
    """The stored tensors of one matrix, perhaps one of a stack."""

    stored: StoredTensors
    name: str
    weight: str  # the name of its plain or FP8 values
    stacked: tuple[int, int] | None
    device: torch.device

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored.shape(name)[bool(self.stacked) :]

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...], *spans: Span
    ) -> Tensor:
        return self.stored.read(name, shape, dtypes, spans, self.stacked).to(self.device)

    def nibbles(
        self, name: str, shape: Shape, axis: int, spans: tuple[Span, Span], order: tuple[int, ...]
    ) -> Tensor:
        """Of a table of that shape, stored eight to a word along `axis`."""
        words, wanted, span = list(shape), list(spans), spans[axis]
        words[axis], wanted[axis] = _count(shape[axis], 8), _covering(span, 8)
        packed = self.read(f"{self.name}.{name}", tuple(words), ("I32",), *wanted).movedim(axis, 1)
        nibbles = torch.stack([(packed >> shift & 15).to(torch.uint8) for shift in order], 2)
        return nibbles.flatten(1).narrow(1, span.start % 8, len(span)).movedim(1, axis)


@dataclass(frozen=True)
class Quantized:
    """A whole matrix, of which nothing has been read yet."""

    name: str
    shape: Shape
    block: Shape
    # The codes of some rows and columns, and the scales of the blocks that those touch.
    read: Callable[[Span, Span], tuple[Tensor, Tensor]]
    order: Tensor | None = None

    def cut(self, rows: Span, columns: Span) -> Matrix:
        """A cut through blocks makes them smaller and repeats their scales, so nothing rounds."""
        if self.order is not None and len(columns) < self.shape[1]:
            raise SetupError(
                f"{self.name} has its columns in activation order (desc_act), so it cannot be "
                "divided: use --tensor-parallel-size 1, or a checkpoint without desc_act."
            )
        codes, scales = self.read(rows, columns)
        if scales.dtype == torch.uint8:
            if columns.start % MX_COLUMNS and scales.shape[1] > 1:
                raise SetupError(
                    f"{self.name} has a scale for every {MX_COLUMNS} columns, and a rank's share "
                    f"would begin at column {columns.start}: lower --tensor-parallel-size."
                )
            return mxfp4(codes, scales)
        height = (
            math.gcd(self.block[0], rows.start, len(rows)) if self.block[0] < self.shape[0] else 1
        )
        width = math.gcd(self.block[1], columns.start) if scales.shape[1] > 1 else len(columns)
        for axis, (span, size) in enumerate([(rows, height), (columns, width)]):
            if scales.shape[axis] != _count(len(span), size):
                starts = torch.arange(span.start, span.stop, size, device=scales.device)
                whole = self.block[axis]
                scales = scales.index_select(axis, starts // whole - span.start // whole)
        codes = codes if self.order is None else codes[:, self.order]
        return Matrix(pack(codes), scales.T.contiguous(), (height, width), len(columns), self.order)


def stored_quantized(module: Module, shape: Shape, scheme: Scheme | None) -> Quantized | None:
    """By the tensors that are there, whatever the config lists. None if the matrix is plain."""
    stored = module.stored
    if f"{module.name}.weight_packed" in stored:
        return _four_bits(module, shape, scheme or Scheme("compressed-tensors", ()))
    if f"{module.name}.qweight" in stored:
        if not scheme or scheme.method not in ("gptq", "awq"):
            raise SetupError(
                f"The checkpoint has {module.name}.qweight, and its config.json does not say "
                "whether that is GPTQ or AWQ: add its quantization_config there."
            )
        return _four_bits(module, shape, scheme)
    # All of them multiply.
    for name in f"{module.weight}_scale", f"{module.weight}_scale_inv", f"{module.name}.scale":
        if name in stored:
            if stored.dtype(module.weight) in _BYTES and stored.dtype(name) == _E8M0:
                return _mxfp4(module, name, shape)
            return _fp8(module, name, shape, scheme)
    return None


def rounded(
    name: str, shape: Shape, form: Format, read: Callable[[Span, Span], Tensor]
) -> Quantized:
    """From plain weights. Whole blocks are rounded, so that any number of ranks have one model."""
    block = min(form.rows, shape[0]), min(form.columns, shape[1])

    def round_part(*spans: Span) -> tuple[Tensor, Tensor]:
        whole = [
            range(span.start - span.start % size, min(span.stop + -span.stop % size, length))
            for span, size, length in zip(spans, block, shape, strict=True)
        ]
        codes, scales = quantize(read(*whole), form, block)
        for axis, span in enumerate(spans):
            codes = codes.narrow(axis, span.start - whole[axis].start, len(span))
        return codes, scales

    return Quantized(name, shape, block, round_part)


def _fp8(module: Module, name: str, shape: Shape, scheme: Scheme | None) -> Quantized:
    found = module.shape(name)
    grid = (*found, 1, 1)[:2]  # one for the matrix or one for each row may be stored flat
    block = _block(name, shape, (grid[0], grid[1]), scheme)

    def read(*spans: Span) -> tuple[Tensor, Tensor]:
        blocks = [_covering(span, size) for span, size in zip(spans, block, strict=True)]
        scales = module.read(name, found[:2], (*FLOATS, _E8M0), *blocks[: len(found)]).float()
        codes = module.read(module.weight, shape, ("F8_E4M3",), *spans)
        return codes, scales.reshape(len(blocks[0]), len(blocks[1]))

    return Quantized(module.name, shape, block, read)


def _mxfp4(module: Module, name: str, shape: Shape) -> Quantized:
    outputs, inputs = shape

    def read(rows: Span, columns: Span) -> tuple[Tensor, Tensor]:
        def table(name: str, dtypes: tuple[str, ...], size: int) -> Tensor:
            whole, span = (outputs, _count(inputs, size)), _covering(columns, size)
            return module.read(name, whole, dtypes, rows, span).view(torch.uint8)

        pairs = table(module.weight, _BYTES, 2)
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
        return codes.narrow(1, columns.start % 2, len(columns)), table(name, (_E8M0,), MX_COLUMNS)

    return Quantized(module.name, shape, (1, MX_COLUMNS), read)


def _four_bits(module: Module, shape: Shape, scheme: Scheme) -> Quantized:
    (outputs, inputs), name = shape, module.name
    by_rows, awq = f"{name}.weight_packed" in module.stored, scheme.method == "awq"
    scale_name = f"{name}.weight_scale" if by_rows else f"{name}.scales"
    groups = (module.shape(scale_name) or (1,))[-1 if by_rows else 0]
    block = _block(scale_name, shape, (outputs, groups), scheme)
    order = _column_order(module, inputs, block[1])
    nibble_order = _AWQ_ORDER if awq else _IN_ORDER
    # AutoGPTQ saves a bias of zeros where the model has none.
    if (bias := f"{name}.bias") in module.stored and not module.stored.peek(bias).any():
        module.stored.discard(bias)

    def read_by_rows(rows: Span, columns: Span) -> tuple[Tensor, Tensor]:
        spans, grid = (rows, _covering(columns, block[1])), (outputs, groups)
        scales, zeros = module.read(scale_name, grid, FLOATS, *spans), torch.tensor(8)
        if f"{name}.weight_zero_point" in module.stored:
            zeros = module.nibbles("weight_zero_point", grid, 0, spans, _IN_ORDER)
        codes = module.nibbles("weight_packed", shape, 1, (rows, columns), _IN_ORDER)
        return codes, with_zeros(scales, zeros)

    def read_by_columns(rows: Span, columns: Span) -> tuple[Tensor, Tensor]:
        spans, grid = (_covering(columns, block[1]), rows), (groups, outputs)
        zeros = module.nibbles("qzeros", grid, 1, spans, nibble_order) + scheme.zero_offset & 15
        if scheme.fixed_zero:
            zeros.fill_(scheme.fixed_zero)
        codes = module.nibbles(
            "qweight", (inputs, outputs), int(awq), (columns, rows), nibble_order
        )
        return codes.T, with_zeros(module.read(scale_name, grid, FLOATS, *spans), zeros).T

    return Quantized(name, shape, block, read_by_rows if by_rows else read_by_columns, order)


def _column_order(module: Module, inputs: int, group: int) -> Tensor | None:
    """The order in which each group's columns lie together, unless they do already."""
    for name in f"{module.name}.g_idx", f"{module.name}.weight_g_idx":
        if name in module.stored:
            groups = module.stored.read(name, (inputs,), ("I32", "I64"), (), module.stacked).long()
            in_order, order = groups.sort(stable=True)
            if not torch.equal(in_order, torch.arange(inputs) // group):
                raise SetupError(f"{name} does not give each group {group} columns.")
            if not torch.equal(in_order, groups):
                return order.to(module.device)
    return None


def _block(name: str, shape: Shape, grid: Shape, scheme: Scheme | None) -> Shape:
    """The last block may be cut short, so a size that the config names goes before a quotient."""
    formats, block = scheme.formats if scheme else set(), []
    for axis, (length, count) in enumerate(zip(shape, grid, strict=True)):
        sizes = [*sorted(form[1 + axis] for form in formats), length // max(count, 1) or 1]
        if not (size := next((size for size in sizes if _count(length, size) == count), 0)):
            raise SetupError(
                f"{name} has {list(grid)} scales, which do not suit a matrix of {list(shape)}: "
                "use the config that came with these weights."
            )
        block.append(min(size, length))
    return block[0], block[1]


def _count(length: int, size: int) -> int:
    return -(-length // size)


def _covering(span: Span, size: int) -> Span:
    return range(span.start // size, _count(span.stop, size))
