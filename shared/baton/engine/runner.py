"""Queues a step's work on the device. Nothing here waits for it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.engine.grammar import Grammars
from baton.engine.graphs import Graphs, fit, graph_shapes, row_buckets
from baton.engine.images import Images, images_in
from baton.engine.logprobs import Scores
from baton.engine.packer import Packer, journals_due, measure, shape_for
from baton.engine.pools import Pools
from baton.engine.sampler import Draw, Sampler
from baton.engine.sizing import Sizes
from baton.engine.staging import upload
from baton.kernels.batch import LongChunk, Shape
from baton.kernels.interface import Kernels
from baton.models.decoder import Decoder
from baton.scheduler.step import Chunk, Step

SCORED_AT_ONCE = 128  # rows of a prompt's logits, which would not fit all together


@dataclass(slots=True)
class Launch:
    """A step in flight."""

    step: Step
    rows: int = 0  # of logits, with padding
    prompt_scores: list[tuple[Chunk, list[Scores]]] = field(default_factory=list)
    draw: Draw | None = None
    ended: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


class Runner:
    def __init__(self, model: Decoder, ops: Kernels, sizes: Sizes, grammars: Grammars) -> None:
        self.model = model
        self.ops = ops
        self.sizes = sizes
        self.grammars = grammars
        self.device = device = model.embedding.device
        layout, (vocab, hidden) = model.layout, model.embedding.shape
        self.pools = Pools(layout, sizes.pages, sizes.slots, sizes.seats, device)
        self.graphs = Graphs()
        self.images = Images(model.vision, device)
        self._shapes: list[Shape] = []
        self._row_buckets: list[int] = []
        tokens, pages = sizes.step_tokens, layout.pages_for(sizes.max_model_len)
        self._packer = Packer(layout.page_tokens, tokens, sizes.seats, pages, device)
        self._residual = model.embedding.new_zeros((tokens, hidden))
        self._logits = torch.zeros((sizes.seats, vocab), device=device)
        self._newest = torch.zeros(sizes.seats + 1, dtype=torch.int32, device=device)
        self._sampler = Sampler(self._logits, self._newest, ops, self.graphs, grammars)

    def forward(self, step: Step) -> Launch:
        """Everything up to the logits. The step before may still be unconfirmed."""
        if self.pools.journals.numel() and (due := journals_due(step)):
            self._settle(due)
        for source, target in step.page_copies:
            self.pools.pages[target].copy_(self.pools.pages[source])
        launch = Launch(step)
        if rows := len(step.decodes) + len(step.chunks):
            pictured = any(map(images_in, step.chunks))
            shape = fit(measure(step), [] if pictured else self._shapes)
            long_chunk = self._packer.pack(step, shape)
            if pictured:
                self._forward(shape, long_chunk, step)
            else:
                self.graphs.run(shape, partial(self._forward, shape, long_chunk))
            launch.rows = next((size for size in self._row_buckets if size >= rows), rows)
            self.graphs.run(("head", launch.rows), partial(self._head, launch.rows))
            start = len(step.decodes)
            for chunk in step.chunks:
                if chunk.sequence.scores_prompt:
                    launch.prompt_scores.append((chunk, self._score(chunk, start)))
                start += chunk.end - chunk.start
        return launch

    def sample(self, launch: Launch) -> None:
        if launch.rows:
            launch.draw = self._sampler.draw(launch.step.rows(), launch.rows)
        if self.device.type == "cuda":
            launch.ended = torch.cuda.Event()
            launch.ended.record()

    def rehearse(self) -> None:
        """Run, on no sequence, every kernel that a step can need."""
        sizes = self.sizes
        # It comes last, so that Triton compiles the rest while FlashInfer compiles for this one.
        largest = shape_for(sizes.step_tokens, 1, 1, 1)
        shapes = [*self._graph_shapes(), largest]
        for shape in {(shape.tokens, bool(shape.chunks)): shape for shape in shapes}.values():
            torch.cuda.synchronize()
            self._packer.pack(Step(), shape)
            self._forward(shape, LongChunk(0, 0, 1, 0, 0) if shape is largest else None)
        for work in self._after_forward().values():
            work()
        for rows in row_buckets(SCORED_AT_ONCE):
            self._score_rows(0, torch.zeros(rows, dtype=torch.int32, device=self.device), 1)
        if self.model.layout.journal:
            self._settle([(0, 0, 1)])

    def capture(self) -> None:
        """Make the graphs. Call it after `rehearse`, on a stream other than the default one."""
        self._shapes, self._row_buckets = self._graph_shapes(), row_buckets(self.sizes.seats)
        for shape in reversed(self._shapes):  # the largest first: the rest reuse its memory
            self.graphs.capture(shape, partial(self._forward, shape))
        for key, work in self._after_forward().items():
            self.graphs.capture(key, work)

    def _graph_shapes(self) -> list[Shape]:
        return graph_shapes(self.sizes.seats, self.sizes.step_tokens, bool(self.model.layout.slot))

    def _after_forward(self) -> dict[Hashable, Callable[[], None]]:
        works: dict[Hashable, Callable[[], None]] = {}
        for rows in row_buckets(self.sizes.seats):
            works["head", rows] = partial(self._head, rows)
            for greedy in (True, False):
                works["sample", rows, greedy] = partial(self._sampler.sample, rows, greedy)
        return works

    def _settle(self, journals: list[tuple[int, int, int]]) -> None:
        table = upload(np.array(journals, np.int32), self.device)
        self.model.settle(table, self.pools.views, self.ops)

    def _forward(
        self, shape: Shape, long_chunk: LongChunk | None = None, pictured: Step | None = None
    ) -> None:
        batch, residual = self._packer.batch(shape, long_chunk), self._residual[: shape.tokens]
        if pictured:
            self.images.attach(pictured, batch)
        self.model.forward(batch, self._newest, residual, self.pools.views, self.ops)

    def _head(self, rows: int) -> None:
        wanted = self._packer.result_tokens[:rows]
        self.model.logits(self._residual, wanted, self._logits[:rows], self.ops)

    def _score(self, chunk: Chunk, start: int) -> list[Scores]:
        """Of the prompt's tokens that the chunk's logits predict."""
        sequence = chunk.sequence
        targets = upload(np.array(sequence.tokens[chunk.start + 1 : chunk.end + 1]), self.device)
        alternatives = sequence.job.sampling.prompt_logprobs or 0
        return [
            self._score_rows(start + first, targets[first : first + SCORED_AT_ONCE], alternatives)
            for first in range(0, len(targets), SCORED_AT_ONCE)
        ]

    def _score_rows(self, start: int, targets: Tensor, alternatives: int) -> Scores:
        rows = torch.arange(start, start + len(targets), dtype=torch.int32, device=self.device)
        logits = self._logits.new_empty((len(rows), self._logits.shape[1]))
        self.model.logits(
            self._residual, rows.clamp_(max=len(self._residual) - 1), logits, self.ops
        )
        return Scores(logits.log_softmax(-1), targets, alternatives)
