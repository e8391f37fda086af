"""A matrix of weights as the kernels read it, or a stack of such matrices.

There are four formats, told apart by the dtypes of `values` and `scales`:

- plain numbers, in the model's dtype;
- FP8 (e4m3), where a weight is its value times its block's scale;
- 4 bits, where it is (nibble - zero) times its block's scale. The zero is the last four bits of the
  scale, so that a kernel's loop has one 32-bit load for both, which it can start early;
- MXFP4, where it is an e2m1 nibble times a power of two for each 32 columns. Its block is a run of
  128 columns, whose four exponents (e8m0) are the bytes of one int32, for the same reason.

Quantized columns are packed in runs of 128, the last filled up with zeros. A run is cut into as
many equal pieces as 16 bits have room for, and its word i has the i-th column of each piece, the
first in the lowest bits. So one shift and one mask free a whole piece, in its order.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
PACKED_RUN = 128
MX_COLUMNS = 32
E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # by a nibble's low bits. The fourth is the sign
_BITS = {FP8: 8, torch.int16: 4}


@dataclass(frozen=True, eq=False, slots=True)
class Matrix:
    """A stack has one more dimension in front of `values` and `scales`."""

    values: Tensor  # [outputs, inputs], or packed
    scales: Tensor | None = None  # [blocks of columns, blocks of rows] float32, or MXFP4's
    block: tuple[int, int] = (1, 1)  # its rows and columns. Only the last of a row may be cut short
    packed_inputs: int = 0
    order: Tensor | None = None  # the input that each column takes, if they are shuffled

    @property
    def bits(self) -> int:
        """Of a quantized weight, or else 0."""
        return _BITS.get(self.values.dtype, 0)

    @property
    def mxfp4(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.int32

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.packed_inputs or self.values.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def format(self) -> Hashable:
        """Equal for matrices whose rows can be joined."""
        order = None if self.order is None else self.order.cpu().numpy().tobytes()
        return self.values.dtype, self.mxfp4, self.inputs, self.block[1], order

    def __getitem__(self, index: int | slice) -> "Matrix":
        """One matrix of a stack, or some."""
        scales = None if self.scales is None else self.scales[index]
        return replace(self, values=self.values[index], scales=scales)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """As plain numbers, in plain torch."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.mxfp4:
            return _widened_mxfp4(self.values, self.scales)[:, : self.inputs].to(dtype)
        rows, columns = self.block
        by_row = self.scales.T.repeat_interleave(rows, 0)[..., None]
        blocks = by_row.shape[1]
        numbers = F.pad(unpack(self.values).float(), (0, blocks * columns - self.packed_width))
        numbers = numbers.view(self.outputs, blocks, columns)
        if self.bits == 4:
            marked = by_row.view(torch.int32)
            numbers, by_row = numbers.sub_(marked & 15), (marked & -16).view(torch.float32)
        weights = numbers.mul_(by_row).flatten(1)[:, : self.inputs].to(dtype)
        return weights if self.order is None else weights[:, self.order.argsort()]

    @property
    def packed_width(self) -> int:
        return self.inputs + -self.inputs % PACKED_RUN


def _widened_mxfp4(values: Tensor, scales: Tensor) -> Tensor:
    levels = torch.tensor([*E2M1, *(-level for level in E2M1)], device=values.device)
    exponents = scales.T.reshape(-1).contiguous().view(torch.uint8).int()
    numbers = levels[unpack(values).int()]
    numbers.view(-1, MX_COLUMNS).mul_((exponents << 23).view(torch.float32)[:, None])
    return numbers


def mxfp4(codes: Tensor, exponents: Tensor) -> Matrix:
    """From uint8: [rows, columns] of nibbles, and an exponent for each MX_COLUMNS of a row."""
    whole_runs = F.pad(exponents, (0, -exponents.shape[1] % 4)).flatten().clone()  # aligned
    scales = whole_runs.view(torch.int32).view(len(codes), -1).T.contiguous()
    return Matrix(pack(codes), scales, (1, PACKED_RUN), codes.shape[1])


def with_zeros(scales: Tensor, zeros: Tensor) -> Tensor:
    """The scales of a 4-bit matrix. Those of 16 bits lose nothing."""
    return (scales.float().view(torch.int32) & -16 | zeros.int()).view(torch.float32)


def pack(codes: Tensor) -> Tensor:
    """From [rows, columns] of FP8, or of nibbles in uint8."""
    padded = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % PACKED_RUN))
    if codes.dtype == FP8:
        return padded.reshape(len(codes), -1, 2, 64).mT.flatten(1).view(FP8)
    runs = padded.reshape(len(codes), -1, 2, 2, 32)
    return (runs[:, :, :, 0] | runs[:, :, :, 1] << 4).mT.flatten(1).view(torch.int16)


def unpack(values: Tensor) -> Tensor:
    if values.dtype == FP8:
        return values.view(len(values), -1, 64, 2).mT.flatten(1)
    shifts = torch.arange(0, 16, 4, dtype=torch.int16, device=values.device)[:, None]
    return (values.view(len(values), -1, 1, 32) >> shifts & 15).flatten(1)


def to_fp8(x: Tensor) -> Tensor:
    """torch would make NaN of a number past the largest."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of all, which have one format."""
    if len(matrices) == 1:
        return matrices[0]
    return _combine(matrices, torch.cat, lambda blocks: torch.cat(blocks, 1))


def stack(matrices: Sequence[Matrix]) -> Matrix:
    return _combine(matrices, torch.stack, torch.stack)


def _combine(
    matrices: Sequence[Matrix],
    of_values: Callable[[list[Tensor]], Tensor],
    of_scales: Callable[[list[Tensor]], Tensor],
) -> Matrix:
    """Blocks become as low as need be, and repeat their scales."""
    first, rows = matrices[0], math.gcd(*(matrix.block[0] for matrix in matrices))
    scales = [
        matrix.scales.repeat_interleave(matrix.block[0] // rows, -1)
        for matrix in matrices
        if matrix.scales is not None
    ]
    values = of_values([matrix.values for matrix in matrices])
    block = rows, first.block[1]
    return replace(first, values=values, scales=of_scales(scales) if scales else None, block=block)
