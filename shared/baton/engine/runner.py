"""Queues a step's work on the device. Nothing here waits for it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from baton.engine.grammar import Grammars
from baton.engine.graphs import fit, row_buckets
from baton.engine.images import Images, images_in
from baton.engine.logprobs import Scores
from baton.engine.packer import measure
from baton.engine.rank_runner import RankRunner, RunStep
from baton.engine.sampler import Draw, Sampler
from baton.engine.sizing import Sizes
from baton.engine.staging import upload
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels
from baton.models.model import Model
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


class Runner(RankRunner):
    """The first rank, which also has the embedding, the vision tower, the head and the sampler."""

    def __init__(
        self,
        model: Model,
        ops: Kernels,
        sizes: Sizes,
        grammars: Grammars,
        tell: Callable[[RunStep], None],
    ) -> None:
        super().__init__(model, ops, sizes)
        self.grammars = grammars
        self._tell = tell  # the other ranks
        self.images = Images(model.vision, self.device)
        self._row_buckets: list[int] = []
        self._logits = torch.zeros((sizes.seats, model.vocab), device=self.device)
        self._newest = torch.zeros(sizes.seats + 1, dtype=torch.int32, device=self.device)
        self._sampler = Sampler(self._logits, self._newest, ops, self.graphs, grammars)

    def forward(self, step: Step) -> Launch:
        """Everything up to the logits. The step before may still be unconfirmed."""
        command = RunStep(
            step.journals_due() if self.model.layout.journal else [], step.page_copies
        )
        if rows := len(step.decodes) + len(step.chunks):
            command.has_images = any(map(images_in, step.chunks))
            command.shape = fit(measure(step), self._shapes)
            command.long_chunk = self._packer.pack(step, command.shape)
        if self.model.rank.degree > 1:
            self._tell(replace(command, packed=self._packer.packed()) if rows else command)
        if command.has_images:
            self.images.write(step, self._spare_embedding, self._spare_rotation)
        self.run(command)
        launch = Launch(step)
        if rows:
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
        for work in self._after_forward().values():
            work()
        for rows in row_buckets(SCORED_AT_ONCE):
            self._score_rows(0, torch.zeros(rows, dtype=torch.int32, device=self.device), 1)
        super().rehearse()

    def capture(self) -> None:
        super().capture()
        self._row_buckets = row_buckets(self.sizes.seats)
        for key, work in self._after_forward().items():
            self.graphs.capture(key, work)

    def _after_forward(self) -> dict[Hashable, Callable[[], None]]:
        works: dict[Hashable, Callable[[], None]] = {}
        for rows in row_buckets(self.sizes.seats):
            works["head", rows] = partial(self._head, rows)
            for greedy in (True, False):
                works["sample", rows, greedy] = partial(self._sampler.sample, rows, greedy)
        return works

    def _embed(self, batch: Batch, residual: Tensor) -> None:
        self.model.embed(batch, self._newest, residual, self.ops)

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
