"""The residual stream: what each layer reads through its norm, and then adds its result to."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from torch import Tensor

from baton.kernels.interface import Kernels, Norm, Normed
from baton.kernels.mlp import ExpertsSpec
from baton.layers.linear import Linear
from baton.parallel.collectives import all_reduce
from baton.parallel.rank import Rank


class Residual:
    """Every rank has all of it. Each adds its share of a layer's result, and they sum those.

    It knows the norms in the order of their use, so that the kernel which adds one layer's result
    can begin the norm of the next.
    """

    def __init__(
        self, first: Normed, norms: Iterable[Norm], scale: float, rank: Rank, ops: Kernels
    ) -> None:
        self._norms = iter(norms)  # those that follow
        self._scale = scale  # of each layer's result
        self._rank = rank
        self._ops = ops
        self.normed = first

    def add_linear(self, x: Tensor, linear: Linear, *more: tuple[Tensor, Linear]) -> None:
        """And `more` products, which belong to the same layer."""
        self._advance()
        self._finish((x, linear), *more)

    def add_experts(self, spec: ExpertsSpec, *more: tuple[Tensor, Linear]) -> None:
        x = self._kept()
        self._ops.add_experts(self._advance(), x, spec, self._scale)
        self._finish(*more)

    @cached_property
    def end(self) -> Tensor:
        """After the last layer, what the output head multiplies."""
        return self._ops.normalize(self.normed)

    @property
    def outputs(self) -> Tensor:
        """And what a draft head reads."""
        return self.end

    def _kept(self) -> Normed:
        """The layer's input, for reading after `_advance`."""
        x = self.normed
        return x if self._rank.leads else Normed(x.values.clone(), x.norm)

    def _finish(self, *products: tuple[Tensor, Linear]) -> None:
        for inner, linear in products:
            linear.add_to(self.normed, inner, self._scale, self._ops)
        self._sum()

    def add_nothing(self) -> None:
        self._advance()
        self._sum()

    def _advance(self) -> Normed:
        self.normed = Normed(self.normed.values, next(self._norms), adapter=self.normed.adapter)
        if not self._rank.leads:
            self.normed.values.zero_()  # so that the sum counts the stream so far only once
        return self.normed

    def _sum(self) -> None:
        if self._rank.degree > 1:
            all_reduce(self.normed.values, self._rank)
            self.normed.weighted = self.normed.squares = None


class Connections:
    """How a model's layers are joined. Here, by one stream that has no weights."""

    nbytes = 0

    def open(
        self, first: Normed, norms: Sequence[Norm], scale: float, rank: Rank, ops: Kernels
    ) -> Residual:
        """The stream of one step. What the head is to read ends up in place of `first`."""
        return Residual(first, norms, scale, rank, ops)
