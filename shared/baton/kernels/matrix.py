"""A matrix of weights as the kernels read it, or a stack of such matrices."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Matrix:
    values: Tensor  # [outputs, inputs], after the stack's dimension if there is one

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def format(self) -> Hashable:
        """Equal for matrices whose rows can be joined."""
        return self.values.dtype, self.inputs

    def __getitem__(self, index: int) -> "Matrix":
        """One matrix of a stack."""
        return Matrix(self.values[index])

    def widened(self, dtype: torch.dtype) -> Tensor:
        """As plain numbers."""
        return self.values.to(dtype)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of all, which have one format."""
    if len(matrices) == 1:
        return matrices[0]
    return Matrix(torch.cat([matrix.values for matrix in matrices]))


def stack(matrices: Sequence[Matrix]) -> Matrix:
    return Matrix(torch.stack([matrix.values for matrix in matrices]))
