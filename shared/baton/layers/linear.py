"""Every matrix of a model: a rank's share of its weights, perhaps a bias, perhaps adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Kernels, Normed
from baton.kernels.lora import Lora, LoraStack
from baton.kernels.matrix import Matrix, join
from baton.kernels.mlp import Activation
from baton.loading.weights import Weights
from baton.parallel.rank import Part, Rank, Span


@dataclass(frozen=True)
class Projection:
    """Where the heads of one projection, such as the keys', lie among a stored matrix's rows."""

    module: str
    part: Part
    stored_rows: int
    offset: int  # inside a group
    groups: int
    unrounded: bool = False

    @classmethod
    def whole(cls, module: str, part: Part) -> "Projection":
        return cls.split(module, part)[0]

    @classmethod
    def split(cls, module: str, *parts: Part, groups: int = 1) -> list["Projection"]:
        """Of a matrix that has `groups` runs of rows, each with some heads of every part."""
        sizes = [part.size // groups for part in parts]
        return [
            cls(module, part, groups * sum(sizes), sum(sizes[:index]), groups)
            for index, part in enumerate(parts)
        ]

    def spans(self, rank: Rank) -> list[Span]:
        (own,), size = rank.spans([self.part]), self.part.size // self.groups
        if not own:
            return [range(0)]
        spans = []
        for group in range(own.start // size, -(-own.stop // size)):
            shift = group * (self.stored_rows // self.groups - size) + self.offset
            first, end = max(own.start, group * size), min(own.stop, (group + 1) * size)
            spans.append(range(first + shift, end + shift))
        return spans


class Share(NamedTuple):
    """The part of a stored matrix that some of a Linear's rows hold. An adapter is cut alike."""

    module: str
    shape: tuple[int, int]  # of the whole
    rows: Sequence[Span]
    columns: Span

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))


@dataclass
class Linear:
    matrices: Sequence[Matrix]  # whose results lie side by side: one for each run of a format
    bias: Tensor | None = None
    shares: Sequence[Share] = ()  # in the order of its rows
    adapters: LoraStack | None = None

    @classmethod
    def by_outputs(
        cls, weights: Weights, projections: Sequence[Projection], inputs: int, bias: bool = False
    ) -> Self:
        """Projections of one input, fused. A rank has its own heads' rows (column parallel)."""
        matrices, biases, shares = [], [], []
        for each in projections:
            spans = each.spans(weights.rank)
            own = weights.unrounded() if each.unrounded else weights
            shape = each.stored_rows, inputs
            matrices.append(own.matrix(each.module, shape, rows=spans))
            shares.append(Share(weights.prefix + each.module, shape, spans, range(inputs)))
            if bias:
                biases.append(weights.tensor(f"{each.module}.bias", each.stored_rows, rows=spans))
        fused = [join(list(run)) for _, run in groupby(matrices, key=lambda each: each.format)]
        return cls(fused, torch.cat(biases).to(weights.dtype) if bias else None, shares)

    @classmethod
    def by_inputs(
        cls, weights: Weights, module: str, outputs: int, inputs: Part, bias: bool = False
    ) -> Self:
        """A rank has its own heads' columns (row parallel). One of them adds the bias."""
        (span,) = weights.rank.spans([inputs])
        matrix = weights.matrix(module, (outputs, inputs.size), columns=span)
        offset = weights.table(f"{module}.bias", outputs) if bias else None
        share = Share(weights.prefix + module, (outputs, inputs.size), [range(outputs)], span)
        return cls([matrix], offset if 0 in span else None, [share])

    @classmethod
    def whole(
        cls, weights: Weights, module: str, outputs: int, inputs: int, bias: bool = False
    ) -> Self:
        offset = weights.table(f"{module}.bias", outputs) if bias else None
        return cls([weights.matrix(module, (outputs, inputs))], offset)

    @property
    def matrix(self) -> Matrix:
        """Of a Linear that has one."""
        (matrix,) = self.matrices
        return matrix

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(share.module for share in self.shares))

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    @property
    def empty(self) -> bool:
        return not all(matrix.values.numel() for matrix in self.matrices)

    def project(self, x: Normed, ops: Kernels) -> Tensor:
        out = ops.linear(x, self.matrices, self.lora(x))
        return out if self.bias is None else out.add_(self.bias)

    def project_activated(
        self, x: Normed, activation: Activation, limit: float | None, ops: Kernels
    ) -> Tensor:
        if len(self.matrices) == 1 and self.bias is None and limit is None:
            return ops.linear_activated(x, self.matrix, activation, self.lora(x))
        return ops.activate(self.project(x, ops), activation, limit)

    def add_to(self, out: Normed, x: Tensor, scale: float, ops: Kernels) -> None:
        if self.bias is not None:
            out.values.add_(self.bias, alpha=scale)
        ops.add_linear(out, x, self.matrix, scale, self.lora(out))

    def lora(self, rows: Normed) -> Lora | None:
        if self.adapters is None or rows.adapter is None:
            return None
        return Lora(self.adapters, rows.adapter)

    def __call__(self, x: Tensor) -> Tensor:
        """In plain torch, for work outside the steps."""
        return F.linear(x, self.matrix.widened(x.dtype), self.bias)
