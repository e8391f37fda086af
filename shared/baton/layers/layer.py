"""What a model asks of every layer. Nothing outside a layer asks what kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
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
    most_read: Mapping[str, int] = {}  # the entries that a row reads of a tensor, if not all

    @cached_property
    def idle(self) -> bool:
        """Whether this rank's share of it is empty."""
        return any(linear.empty for linear in self.linears)

    def weight_bytes(self) -> int:
        """Of this rank's matrices."""
        return sum(linear.nbytes for linear in self.linears)

    def cache_bytes(self, context: int) -> int:
        """Of a decode row's pages and slot, those that its step has to read."""
        total = 0
        for placed in self.layout.in_page + self.layout.in_slot:
            tensor, stored = placed.tensor, placed.shape[1]
            held = context // tensor.tokens_per_entry if tensor in self.layout.paged else stored
            total += placed.nbytes // stored * min(held, self.most_read.get(tensor.name, held))
        return total

    def settle(self, journals: Tensor, cache: Cache, ops: Kernels) -> None:
        """Fold journals into their slots. Each is a row (seat, slot, steps).

        It is called once for all the layers with this layout, which are `cache`'s second dimension.
        """


class Layer(Stateful, ABC):
    norm: Norm  # of its input
    scratch_bytes = 0  # that its GPU kernels may take in a step, however few its tokens
    scan_width = 0  # the values that they keep of each token in scan order, padding included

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
