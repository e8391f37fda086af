"""The residual stream: what each layer reads through its norm, and then adds its result to."""

from collections.abc import Iterable

from torch import Tensor

from baton.kernels.interface import ExpertsSpec, Kernels, Norm, Normed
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
        x = self.normed
        if not self._rank.leads:
            x = Normed(x.values.clone(), x.norm)
        self._ops.add_experts(self._advance(), x, spec, self._scale)
        self._finish(*more)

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
