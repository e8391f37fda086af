"""Queues a step's work on the device. Nothing here waits for it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from baton.engine.grammar import Grammars
from baton.engine.graphs import fit, row_buckets
from baton.engine.images import Images, images_in
from baton.engine.logits_processor import changes_logits
from baton.engine.logprobs import Scores
from baton.engine.packer import measure, shape_for
from baton.engine.rank_runner import SCORED_AT_ONCE, RankRunner, RunStep
from baton.engine.sampler import Draw, Row, Sampler
from baton.engine.sizing import Sizes
from baton.engine.staging import download, upload
from baton.kernels.interface import Kernels
from baton.models.model import Model
from baton.scheduler.step import Chunk, Step


@dataclass(slots=True)
class Launch:
    """A step in flight."""

    step: Step
    rows: int = 0  # of logits, with padding
    prompt_scores: list[tuple[Chunk, list[Scores]]] = field(default_factory=list)
    head_drafts: tuple[Tensor, torch.cuda.Event | None] | None = None  # on their way to the host
    draw: Draw | None = None
    ended: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.ended is None or self.ended.query()


class Runner(RankRunner):
    """The first rank, which also has the vision tower and the sampler."""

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
        self._logit_buckets: list[int] = []
        self._launch = Launch(Step())  # the last one
        self._every_row = self._packer.batch(shape_for(0, sizes.seats, 0, 0, sizes.row_tokens))
        self._sampler = Sampler(
            self._logits, self._every_row, self._progress, ops, self.graphs, grammars
        )

    def forward(self, step: Step) -> Launch:
        """Everything up to the logits. The step before may still be unconfirmed."""
        launch = self._launch = Launch(step)
        command = RunStep(step.settles, step.page_copies)
        if rows := step.decode_tokens + len(step.chunks):
            command.has_images = any(map(images_in, step.chunks))
            command.shape = fit(measure(step, self.sizes.row_tokens), self._shapes)
            if self.adapters:
                adapted = (sequence for sequence in step.sequences() if sequence.adapter_place)
                command.adapters = {each.adapter_place: each.job.adapter for each in adapted}
                command.shape = command.shape._replace(adapted=bool(command.adapters))
            command.long_chunk = self._packer.pack(step, command.shape)
            command.logit_rows = launch.rows = _padded(rows, self._logit_buckets)
        scored = list(_scored(step))
        command.scored = [(start, len(targets)) for _, runs in scored for start, targets in runs]
        if passes := step.head_passes:
            command.drafting = _padded(len(step.decodes), self._row_buckets), passes
        if self.model.rank.degree > 1:
            self._tell(replace(command, packed=self._packer.packed()) if rows else command)
        if command.has_images:
            self.images.write(step, self._spare_embedding, self._spare_rotation)
        self.run(command)
        self._run_head(command)
        for chunk, runs in scored:
            alternatives = chunk.sequence.job.sampling.prompt_logprobs or 0
            scores = [
                _score(self._prompt_logits(start, len(targets)), targets, alternatives)
                for start, targets in runs
            ]
            launch.prompt_scores.append((chunk, scores))
        return launch

    def sample(self, launch: Launch) -> None:
        if launch.rows:
            launch.draw = self._sampler.draw(_rows(launch), launch.rows)
        launch.ended = self._now()

    def rehearse(self) -> None:
        for work in self._after_forward().values():
            work()
        for rows in row_buckets(SCORED_AT_ONCE):
            _score(self._logits.new_zeros((rows, self.model.vocab)), np.zeros(rows, np.int32), 1)
        super().rehearse()

    def capture(self) -> None:
        super().capture()
        self._row_buckets = row_buckets(self.sizes.seats)
        self._logit_buckets = row_buckets(self.sizes.decode_tokens)
        for key, work in self._after_forward().items():
            self.graphs.capture(key, work)

    def _after_forward(self) -> dict[Hashable, Callable[[], None]]:
        works: dict[Hashable, Callable[[], None]] = {}
        if self.sizes.row_tokens > 1:
            works["accept"] = self._sampler.accept
        for rows in row_buckets(self.sizes.decode_tokens):
            for greedy in (True, False):
                works["sample", rows, greedy] = partial(self._sampler.sample, rows, greedy)
        return works

    def _drafted(self) -> None:
        """Rules for a request's logits need its drafts, and get them while the model runs."""
        decodes = self._launch.step.decodes
        if any(changes_logits(decode.sequence.job.sampling) for decode in decodes):
            tokens = download(self._every_row.plan.tokens[: len(decodes)])
            self._launch.head_drafts = tokens, self._now()

    def _now(self) -> torch.cuda.Event | None:
        """It has happened once the work queued so far has ended."""
        if self.device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record()
        return event


def _scored(step: Step) -> Iterator[tuple[Chunk, list[tuple[int, np.ndarray]]]]:
    """Of each chunk that is scored, runs of rows: where they start, and the tokens they predict."""
    start = step.decode_tokens
    for chunk in step.chunks:
        if chunk.sequence.scores_prompt:
            targets = np.array(chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1])
            firsts = range(0, len(targets), SCORED_AT_ONCE)
            yield chunk, [(start + at, targets[at : at + SCORED_AT_ONCE]) for at in firsts]
        start += chunk.end - chunk.start


def _score(logits: Tensor, targets: np.ndarray, alternatives: int) -> Scores:
    return Scores(logits.log_softmax(-1), upload(targets, logits.device), alternatives)


def _padded(rows: int, buckets: list[int]) -> int:
    return next((size for size in buckets if size >= rows), rows)


def _rows(launch: Launch) -> list[Row]:
    """The step before is confirmed, so each sequence's length is known."""
    step, chosen = launch.step, None
    if launch.head_drafts:
        tokens, arrival = launch.head_drafts
        if arrival:
            arrival.synchronize()
        chosen = tokens[:, 1:].tolist()
    rows = [
        Row(
            s,
            s.computed + 1,
            drafts.length,
            chosen[row][: drafts.length] if chosen else drafts.tokens,
        )
        for row, (s, _, _, _, drafts) in enumerate(step.decodes)
    ]
    return rows + [Row(chunk.sequence, chunk.end) for chunk in step.chunks]
