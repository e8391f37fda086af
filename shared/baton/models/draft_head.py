"""A multi-token prediction (MTP) head: one more block, which guesses the model's next tokens.

Its input at a position is that position's token and the model's output one position earlier. So
what it keeps for a prefix depends on no later token, and the cache and the handoff need not know
of it. Position 0 has no input, and is not attended to.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.cache.layout import CacheLayout, CacheTensor
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm, Normed
from baton.kernels.matrix import Matrix, join
from baton.layers.attention import Attention
from baton.layers.layer import Cache, Layer, Stateful
from baton.layers.linear import Linear
from baton.layers.recurrent import ring_tokens
from baton.layers.residual import Connections, Residual
from baton.layers.window import WindowAttention
from baton.loading.formats import rounded
from baton.loading.schemes import Format
from baton.loading.weights import PIECE, Weights
from baton.parallel.collectives import all_reduce
from baton.parallel.rank import Rank

ROUGH = Format(4, 1, 128)
DELAY = 0.0, 0.0, 1.0, 0.0  # the taps of a convolution that gives each token the input before


class Join(Stateful):
    """Makes the block's input, as the sum of two products. Every rank has all of it."""

    def __init__(
        self, weights: Weights, norms: Sequence[Norm], linears: Sequence[Linear], streams: int = 1
    ) -> None:
        """The tokens' norm and product come first, then those of each stream of the outputs."""
        self._token_norm, self._output_norm = norms
        self.linears = linears
        self._streams, size = streams, streams * len(self._token_norm.weight)
        self._taps = torch.tensor(DELAY, device=weights.device)[:, None].repeat(1, size)
        ring, dtype = ring_tokens(len(DELAY), weights.row_tokens), weights.dtype_name
        self.layout = CacheLayout(
            slot=(CacheTensor("outputs", dtype, 1, (len(DELAY) - 1, size)),),
            journal=(CacheTensor("new_outputs", dtype, 1, (ring, size)),),
        )

    def begin(self, embeddings: Tensor, ops: Kernels) -> Tensor:
        """The tokens' part."""
        return self.linears[0].project(Normed(embeddings, self._token_norm), ops)

    def earlier(self, outputs: Tensor, batch: Batch, cache: Cache, ops: Kernels) -> Tensor:
        """For each token, the output of the one before it. It keeps the last ones."""
        return ops.convolve(
            outputs, self._taps, None, cache["outputs"], cache["new_outputs"], batch
        )

    def last(self, embeddings: Tensor, batch: Batch, cache: Cache, ops: Kernels) -> Tensor:
        """Each row's last output. What this leaves in the ring, `remember` replaces."""
        filler = embeddings[:, None].expand(-1, self._streams, -1).flatten(1)
        return self.earlier(filler, batch, cache, ops)

    def end(self, begun: Tensor, earlier: Tensor, norm: Norm, ops: Kernels) -> Normed:
        """Each token's streams, side by side."""
        if self._streams > 1:
            begun = begun.repeat_interleave(self._streams, 0)
        x, outputs = Normed(begun, norm), Normed(earlier.reshape(begun.shape), self._output_norm)
        self.linears[1].add_to(x, ops.normalize(outputs), 1.0, ops)
        return x if self._streams == 1 else Normed(begun.view(earlier.shape), norm)

    def settle(self, journals: Tensor, cache: Cache, ops: Kernels) -> None:
        ops.settle_window(cache["outputs"], cache["new_outputs"], journals)


class DraftHead:
    def __init__(
        self,
        join: Join,
        attention: Attention | WindowAttention,
        feed_forward: Layer,
        norm: Norm,
        connections: Connections,
        rank: Rank,
    ) -> None:
        self.join = join
        self.parts = join, attention, feed_forward
        self.connections = connections
        self._norms = feed_forward.norm, norm
        self._rank = rank
        attention.spec.first_position = 1

    def remember(
        self, begun: Tensor, outputs: Tensor, batch: Batch, caches: Sequence[Cache], ops: Kernels
    ) -> None:
        """Keep the keys and values of a step's tokens, in place of any that drafting wrote."""
        join, attention, _ = self.parts
        stream = self._open(begun, join.earlier(outputs, batch, caches[0], ops), ops)
        attention.store(stream.normed, batch, caches[1], ops)
        all_reduce(begun[:1], self._rank)  # a step ends in a sum, so that every rank has ended it

    def guess(
        self,
        embeddings: Tensor,
        earlier: Tensor | None,
        batch: Batch,
        caches: Sequence[Cache],
        ops: Kernels,
    ) -> Residual:
        """The block's stream for one draft. `earlier` is the outputs of the draft before."""
        join, attention, feed_forward = self.parts
        begun = join.begin(embeddings, ops)
        earlier = join.last(embeddings, batch, caches[0], ops) if earlier is None else earlier
        stream = self._open(begun, earlier, ops)
        attention.run(stream, batch, caches[1], ops)
        feed_forward.run(stream, batch, caches[2], ops)
        return stream

    def _open(self, begun: Tensor, earlier: Tensor, ops: Kernels) -> Residual:
        join, attention, _ = self.parts
        first = join.end(begun, earlier, attention.norm, ops)
        return self.connections.open(first, self._norms, 1.0, self._rank, ops)


def rough_copy(head: Matrix) -> Matrix:
    """Of a plain output head, in 4 bits."""
    rows, columns = shape = head.outputs, head.inputs
    whole = rounded("lm_head", shape, ROUGH, lambda r, c: head.values[r.start : r.stop])
    step = rows if head.values.is_meta else max(PIECE // columns, 1)
    pieces = (range(rows)[first : first + step] for first in range(0, rows, step))
    return join([whole.cut(piece, range(columns)) for piece in pieces])
