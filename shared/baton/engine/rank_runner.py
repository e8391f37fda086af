"""The part of a step that every rank runs: the pools' upkeep, and the layers."""

from functools import partial

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.engine.graphs import Graphs, graph_shapes
from baton.engine.packer import Packer, shape_for
from baton.engine.pools import Pools
from baton.engine.sizing import Sizes
from baton.engine.staging import upload
from baton.kernels.batch import Batch, LongChunk, Shape
from baton.kernels.interface import Kernels
from baton.models.model import Model
from baton.parallel.collectives import all_reduce, broadcast
from baton.scheduler.step import Step


class RunStep(Struct, tag=True):
    """One step, as every rank needs it. Its parts run in the order of its fields."""

    settles: list[tuple[int, int, int]]
    page_copies: list[tuple[int, int]]
    shape: Shape | None = None  # None if it has no tokens
    long_chunk: LongChunk | None = None
    has_images: bool = False
    packed: bytes = b""  # the batch, for a rank that did not pack it


class RankRunner:
    def __init__(self, model: Model, ops: Kernels, sizes: Sizes) -> None:
        self.model = model
        self.ops = ops
        self.sizes = sizes
        self.device = device = model.device
        layout = model.layout
        first_spares = model.vocab, len(model.body.rotation)
        self._spare_embedding, self._spare_rotation = model.add_spare_rows(sizes.step_tokens)
        self.pools = Pools(layout, sizes.pages, sizes.slots, sizes.seats, device, model.rank)
        model.use_cache(self.pools.views)
        self.graphs = Graphs()
        self._shapes: list[Shape] = []
        tokens, pages = sizes.step_tokens, layout.pages_for(sizes.max_model_len)
        self._packer = Packer(layout.page_tokens, tokens, sizes.seats, pages, device, first_spares)
        self._residual = torch.zeros((tokens, model.hidden), dtype=model.dtype, device=device)

    def run(self, step: RunStep) -> None:
        """Once the first rank's device has ended it, no rank's still writes to its pools.

        Handoffs rely on that. It holds because the last thing queued is a sum over the ranks.
        """
        if step.settles:
            self._settle(step.settles)
        for source, target in step.page_copies:
            self.pools.pages[target].copy_(self.pools.pages[source])
        if step.packed:
            self._packer.take(step.packed)
        if step.shape is None:
            all_reduce(self._residual[:1], self.model.rank)
            return
        if step.has_images:
            broadcast(self._spare_rotation[: step.shape.tokens], self.model.rank)
        self.graphs.run(step.shape, partial(self._forward, step.shape, step.long_chunk))

    def rehearse(self) -> None:
        """Run, on no sequence, every kernel that a step can need."""
        if self.model.layout.journal:
            self._settle([(0, 0, 1)])
        # It comes last, so that Triton compiles the rest while FlashInfer compiles for this one.
        largest = shape_for(self.sizes.step_tokens, 1, 1, 1)
        shapes = [*self._graph_shapes(), largest]
        for shape in {(shape.tokens, bool(shape.chunks)): shape for shape in shapes}.values():
            torch.cuda.synchronize()
            self._packer.pack(Step(), shape)
            self._forward(shape, LongChunk(0, 0, 1, 0, 0) if shape is largest else None)

    def capture(self) -> None:
        """Make the graphs. Call it after `rehearse`, on a stream other than the default one."""
        self._shapes = self._graph_shapes()
        for shape in reversed(self._shapes):  # the largest first: the rest reuse its memory
            self.graphs.capture(shape, partial(self._forward, shape))

    def _graph_shapes(self) -> list[Shape]:
        return graph_shapes(self.sizes.seats, self.sizes.step_tokens, bool(self.model.layout.slot))

    def _settle(self, journals: list[tuple[int, int, int]]) -> None:
        table = upload(np.array(journals, np.int32), self.device)
        self.model.settle(table, self.ops)

    def _forward(self, shape: Shape, long_chunk: LongChunk | None = None) -> None:
        batch, residual = self._packer.batch(shape, long_chunk), self._residual[: shape.tokens]
        self._embed(batch, residual)
        broadcast(residual, self.model.rank)
        self.model.forward(batch, residual, self.ops)

    def _embed(self, batch: Batch, residual: Tensor) -> None:
        """Only the first rank does."""
