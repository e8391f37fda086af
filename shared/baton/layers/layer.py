"""What a model asks of every layer. Nothing outside a layer asks what kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from baton.cache.layout import CacheLayout
from baton.kernels.batch import Batch, LongChunk
from baton.kernels.interface import Kernels, Norm
from baton.layers.linear import Linear
from baton.layers.residual import Residual

Cache = dict[str, Tensor]  # by the names that the layer declares: [pages, slots or seats, ...]


class Stateful:
    """A part of a model that has weights, and may keep something for each sequence."""

    layout = CacheLayout()  # what it keeps in pages, slot and journal, over all the ranks
    linears: Sequence[Linear] = ()

    @cached_property
    def idle(self) -> bool:
        """Whether this rank's share of it is empty."""
        return any(linear.empty for linear in self.linears)

    def weight_bytes(self, rows: int | None = None) -> float:
        """Of this rank's matrices: all, or those that a step of so many rows reads on average."""
        return sum(linear.nbytes for linear in self.linears)

    def settle(self, journals: Tensor, cache: Cache, ops: Kernels) -> None:
        """Fold journals into their slots. Each is a row (seat, slot, steps).

        It is called once for all the layers with this layout, which are `cache`'s second dimension.
        """


class Layer(Stateful, ABC):
    norm: Norm  # of its input
    scratch_bytes = 0  # that its GPU kernels may take in a step, however few its tokens

    def leaves_graph(self, chunk: LongChunk) -> bool:
        """Whether a step with this chunk ends sooner if it is launched, and not replayed."""
        return False

    @abstractmethod
    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        """Read the stream, and add to it once."""

    def skip(self, stream: Residual) -> None:
        """In place of `forward` on an idle rank, which must still join the others' sums."""
        stream.add_nothing()

    def run(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        if self.idle:
            self.skip(stream)
        else:
            self.forward(stream, batch, cache, ops)
