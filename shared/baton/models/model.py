"""What every family is: an embedding, layers on a residual stream, and a head."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from baton.cache.layout import CacheLayout, union
from baton.errors import SetupError
from baton.kernels.batch import Batch, LongChunk
from baton.kernels.interface import Kernels, Norm, Normed
from baton.layers.embedding import Embedding
from baton.layers.layer import Cache, Layer, Stateful
from baton.layers.residual import Connections
from baton.layers.vision import VisionTower
from baton.loading.weights import Weights
from baton.models.draft_head import DraftHead, rough_copy


@dataclass
class Body:
    """What a family's `build` makes: this rank's share of all between the embedding and head."""

    layers: Sequence[Layer]
    norm: Norm  # before the head
    rotation: Tensor  # the one table of all its attention layers
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each layer's result
    vision: VisionTower | None = None
    draft_head: DraftHead | None = None
    connections: Connections = field(default_factory=Connections)


class Model:
    def __init__(self, embedding: Embedding, body: Body, weights: Weights) -> None:
        self.embedding = embedding
        self.body = body
        self.vision = body.vision
        self.rank, self.device, self.dtype = weights.rank, weights.device, weights.dtype
        self.vocab, self.hidden = embedding.vocab, embedding.table.shape[1]
        self.draft_head = head = body.draft_head
        self.row_tokens = weights.row_tokens
        self._parts: list[Stateful] = [*body.layers, *(head.parts if head else ())]
        # Of the whole model, at any degree.
        self.layout, self._names = union(part.layout for part in self._parts)
        self.layout_without_head = union(layer.layout for layer in body.layers)[0]
        self.rough_head = None  # a CPU would widen it for every draft
        logits = embedding.head.matrix
        if head and self.device.type != "cpu" and logits.outputs and not logits.bits:
            self.rough_head = rough_copy(logits)
        if not self.layout.paged:
            raise SetupError("The model has no attention layer, and Baton needs at least one.")
        self._norms = [*(layer.norm for layer in body.layers), body.norm]
        self._caches: list[Cache] = []  # of each layer
        self._kinds: dict[CacheLayout, tuple[Stateful, Cache]] = {}  # of all layers with a layout

    @property
    def weight_bytes(self) -> int:
        """Of this rank's matrices."""
        connections = self.body.connections, self.draft_head and self.draft_head.connections
        others = self.embedding, self.vision, self.rough_head, *connections
        total = sum(part.weight_bytes() for part in self._parts)
        return total + sum(each.nbytes for each in others if each)

    @property
    def widest(self) -> int:
        """The weights of the largest quantized matrix, which a prefill step may widen."""
        linears = [linear for part in self._parts for linear in part.linears]
        quantized = [each for linear in linears for each in linear.matrices if each.bits]
        return max((matrix.outputs * matrix.inputs for matrix in quantized), default=0)

    @property
    def scratch_bytes(self) -> int:
        return max(layer.scratch_bytes for layer in self.body.layers)

    def leaves_graph(self, chunk: LongChunk) -> bool:
        return any(layer.leaves_graph(chunk) for layer in self.body.layers)

    def use_cache(self, views: dict[str, Tensor]) -> None:
        """Give each layer its part of the pools, whose views go by the names in `layout`."""
        before = Counter[CacheLayout]()
        for layer in self._parts:
            kind = {own: views[name] for own, name in self._names[layer.layout].items()}
            if layer.idle:
                # A handoff would take this rank for one that has them, though it never writes them.
                assert all(each.parts for each in layer.layout.paged + layer.layout.slot), (
                    f"{type(layer).__name__} must make what it keeps whole a group of heads"
                )
            else:
                self._kinds.setdefault(layer.layout, (layer, kind))
            self._caches.append({own: view[:, before[layer.layout]] for own, view in kind.items()})
            before[layer.layout] += 1

    def add_spare_rows(self, count: int) -> tuple[Tensor, Tensor]:
        """Lengthen the embedding and rotary tables, once, and return the new rows.

        A step's images are written there, so that the step itself is like any other.
        """
        rotation, positions = self.body.rotation, len(self.body.rotation)
        rotation.resize_(positions + count, rotation.shape[1])
        return self.embedding.add_spare_rows(count, self.vision is not None), rotation[positions:]

    def embed(self, tokens: Tensor, residual: Tensor, ops: Kernels) -> None:
        self.embedding.embed(tokens, self.body.embedding_scale, residual, ops)

    def forward(self, batch: Batch, residual: Tensor, ops: Kernels) -> None:
        """Take `residual`, [tokens, hidden], from the embeddings to the last layer's result."""
        body, head, (first, *norms) = self.body, self.draft_head, self._norms
        begun = head.join.begin(residual, ops) if head else residual
        rows = Normed(residual, first, adapter=batch.adapter if batch.shape.adapted else None)
        stream = body.connections.open(rows, norms, body.residual_scale, self.rank, ops)
        for layer, cache in zip(body.layers, self._caches, strict=False):
            layer.run(stream, batch, cache, ops)
        if head:
            head.remember(begun, stream.outputs, batch, self._caches[len(body.layers) :], ops)

    def draft(
        self, batch: Batch, embeddings: Tensor, earlier: Tensor | None, out: Tensor, ops: Kernels
    ) -> Tensor:
        """Guess the token after each row's one. The result is the next draft's `earlier`."""
        assert self.draft_head
        caches = self._caches[len(self.body.layers) :]
        stream = self.draft_head.guess(embeddings, earlier, batch, caches, ops)
        self.embedding.draft(stream.end, self.rough_head, out, ops)
        return stream.outputs

    def logits(self, residual: Tensor, rows: Tensor, out: Tensor, ops: Kernels) -> None:
        self.embedding.logits(Normed(residual, self.body.norm), rows, out, ops)

    def settle(self, journals: Tensor, ops: Kernels) -> None:
        for layer, cache in self._kinds.values():
            layer.settle(journals, cache, ops)
