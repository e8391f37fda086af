"""The part of a step that every rank runs: the pools' upkeep, the layers and the head."""

from functools import partial

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.engine.adapters import HeldAdapters
from baton.engine.graphs import Graphs, graph_shapes, row_buckets
from baton.engine.packer import Packer, shape_for
from baton.engine.pools import Pools
from baton.engine.sizing import Sizes
from baton.engine.staging import copy, upload
from baton.kernels.batch import Batch, LongChunk, Progress, Shape
from baton.kernels.interface import Kernels
from baton.models.adapters import AdapterPool
from baton.models.model import Model
from baton.parallel.collectives import all_reduce, broadcast
from baton.scheduler.step import Settle, Step

SCORED_AT_ONCE = 128  # rows of a prompt's logits, which would not fit all together


class RunStep(Struct, tag=True):
    """One step, as every rank needs it. Its parts run in the order of its fields."""

    settles: list[Settle]
    page_copies: list[tuple[int, int]]
    adapters: dict[int, str] = {}  # the digest for each place that it uses
    drafting: tuple[int, int] | None = None  # the draft head's rows and passes
    shape: Shape | None = None  # None if it has no tokens
    long_chunk: LongChunk | None = None
    has_images: bool = False
    packed: bytes = b""  # the batch, for a rank that did not pack it
    logit_rows: int = 0  # to sample from, with padding
    scored: list[tuple[int, int]] = []  # the start and the number of tokens whose logits are scored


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
        self.adapters: HeldAdapters | None = None
        if sizes.adapters:
            self.adapters = HeldAdapters(AdapterPool(model, sizes.adapters, sizes.adapter_rank))
        self.graphs = Graphs()
        self._shapes: list[Shape] = []
        tokens, pages = sizes.step_tokens, layout.pages_for(sizes.max_model_len)
        self._packer = Packer(
            layout.page_tokens, tokens, sizes.seats, pages, device, first_spares, sizes.row_tokens
        )
        counts = (torch.zeros(sizes.seats + 1, dtype=torch.int32, device=device) for _ in range(2))
        self._progress = Progress(*counts)
        self._residual = torch.zeros((tokens, model.hidden), dtype=model.dtype, device=device)
        width = model.vocab if model.rank.leads else 0
        self._logits = torch.zeros((sizes.decode_tokens, width), device=device)

    def follow(self, step: RunStep) -> None:
        """All of a step, on a rank other than the first."""
        self.run(step)
        self._run_head(step)
        for start, count in step.scored:
            self._prompt_logits(start, count)

    def run(self, step: RunStep) -> None:
        """Once the first rank's device has ended it, no rank's still writes to its pools.

        Handoffs rely on that. It holds because the last thing queued is a sum over the ranks.
        """
        if self.sizes.row_tokens > 1:
            broadcast(self._progress.rejected, self.model.rank)
        if step.settles:
            self._settle(step.settles)
        for source, target in step.page_copies:
            copy(self.pools.pages[target], self.pools.pages[source])
        if self.adapters:
            self.adapters.bring(step.adapters)
        if step.packed:
            self._packer.take(step.packed)
        if step.shape is None:
            all_reduce(self._residual[:1], self.model.rank)
            return
        if step.drafting:
            self.graphs.run(("draft", *step.drafting), partial(self._draft, *step.drafting))
            self._drafted()
        if step.has_images:
            broadcast(self._spare_rotation[: step.shape.tokens], self.model.rank)
        if step.long_chunk and self.model.leaves_graph(step.long_chunk):
            self._forward(step.shape, step.long_chunk)
        else:
            self.graphs.run(step.shape, partial(self._forward, step.shape, step.long_chunk))

    def rehearse(self) -> None:
        """Run, on no sequence, every kernel that a step can need."""
        for rows in row_buckets(self.sizes.decode_tokens):
            self._head(rows)
        for rows in row_buckets(SCORED_AT_ONCE):
            self._prompt_logits(0, rows)
        if self.model.layout.journal:
            self._settle([Settle(0, 0, 1, True)])
        self._packer.pack(Step(), shape_for(self.sizes.seats, self.sizes.seats, 0, 0))
        for rows, passes in self._draftings():
            if passes <= 2:
                self._draft(rows, passes)
        # It comes last, so that Triton compiles the rest while FlashInfer compiles for this one.
        largest = shape_for(self.sizes.step_tokens, 1, 1, 1)
        shapes = [*self._graph_shapes(), largest]
        # Steps with chunks add no kernels for rows to those of decode steps.
        for shape in {shape.tokens if shape.chunks else shape: shape for shape in shapes}.values():
            for each in self._variants(shape):
                torch.cuda.synchronize()
                self._packer.pack(Step(), each)
                self._forward(each, LongChunk(0, 0, 1, 0, 0) if shape is largest else None)

    def capture(self) -> None:
        """Make the graphs. Call it after `rehearse`, on a stream other than the default one."""
        self._shapes = self._graph_shapes()
        for shape in reversed(self._shapes):  # the largest first: the rest reuse its memory
            for each in self._variants(shape):
                self.graphs.capture(each, partial(self._forward, each))
        for drafting in reversed(self._draftings()):
            self.graphs.capture(("draft", *drafting), partial(self._draft, *drafting))
        for rows in reversed(row_buckets(self.sizes.decode_tokens)):
            self.graphs.capture(("head", rows), partial(self._head, rows))

    def _graph_shapes(self) -> list[Shape]:
        return graph_shapes(self.sizes, bool(self.model.layout.slot))

    def _variants(self, shape: Shape) -> list[Shape]:
        """Steps without adapters have graphs of their own, and so lose nothing."""
        return [shape._replace(adapted=True), shape] if self.adapters else [shape]

    def _draftings(self) -> list[tuple[int, int]]:
        passes = range(1, self.sizes.row_tokens if self.model.draft_head else 0)
        return [(rows, each) for rows in row_buckets(self.sizes.seats) for each in passes]

    def _settle(self, settles: list[Settle]) -> None:
        table = upload(np.array([each[:3] for each in settles], np.int32), self.device)
        if any(each.unsure for each in settles):
            behind = upload(np.array([each.seat * each.unsure for each in settles]), self.device)
            table[:, 2] -= self._progress.rejected[behind]
        self.model.settle(table, self.ops)

    def _draft(self, rows: int, passes: int) -> None:
        batch, earlier = self._packer.batch(shape_for(rows, rows, 0, 0), drafting=True), None
        for done in range(passes):
            embeddings, out = self._embed(batch, done), batch.plan.tokens[:, done + 1]
            earlier = self.model.draft(batch, embeddings, earlier, out, self.ops)

    def _drafted(self) -> None:
        """The draft head's work is queued, and the model's is not yet."""

    def _forward(self, shape: Shape, long_chunk: LongChunk | None = None) -> None:
        batch = self._packer.batch(shape, long_chunk)
        self.model.forward(batch, self._embed(batch), self.ops)

    def _embed(self, batch: Batch, skipped: int = 0) -> Tensor:
        residual = self._residual[: batch.shape.tokens]
        if batch.shape.rows:
            self.ops.place_rows(batch, self._progress, self.model.layout.page_tokens, skipped)
        self.model.embed(batch.token, residual, self.ops)
        return residual

    def _run_head(self, step: RunStep) -> None:
        if step.logit_rows:
            self.graphs.run(("head", step.logit_rows), partial(self._head, step.logit_rows))

    def _head(self, rows: int) -> None:
        wanted = self._packer.result_tokens[:rows]
        self.model.logits(self._residual, wanted, self._logits[:rows], self.ops)

    def _prompt_logits(self, start: int, count: int) -> Tensor:
        rows = torch.arange(start, start + count, dtype=torch.int32, device=self.device)
        logits = self._logits.new_empty((count, self._logits.shape[1]))
        self.model.logits(
            self._residual, rows.clamp_(max=len(self._residual) - 1), logits, self.ops
        )
        return logits
