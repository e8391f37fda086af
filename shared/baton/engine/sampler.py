"""Turns a step's logits into tokens, which stay on the device for the next step."""

import struct
from collections import abc
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from baton.engine.grammar import Grammars
from baton.engine.graphs import Graphs
from baton.engine.logits_processor import LogitsProcessor, process_logits
from baton.engine.logprobs import Scores
from baton.engine.staging import Staging, download, upload
from baton.kernels.batch import Batch, Progress, SampleBatch
from baton.kernels.interface import NOT_FINITE, REJECTED, Kernels
from baton.scheduler.sequence import Phase, Sequence
from baton.scheduler.step import Sampled

MIN_TEMPERATURE = 1e-5  # below it, scaled logits overflow and the result is the greedy one anyway

_NOISE_KEY = struct.Struct("<qqq")
_ROW = struct.Struct("<fffi8si")  # a column for each tensor of SampleBatch
_COLUMNS = _ROW.size // 4


class Row(NamedTuple):
    """A sequence's rows of logits: one after `length` tokens, and one after each draft."""

    sequence: Sequence
    length: int
    drafts: int = 0
    draft_tokens: abc.Sequence[int] = ()  # at least where its logits are processed


@dataclass(slots=True)
class Draw:
    """A step's tokens, on their way from the device."""

    rows: list[Row]
    tokens: Tensor
    scored: list[int]  # rows of the logits
    scores: Scores | None

    def read(self) -> list[Sampled]:
        results, tokens, first = [], self.tokens.tolist(), 0
        scores = dict(zip(self.scored, self.scores.read(), strict=True)) if self.scores else {}
        for sequence, _, drafts, _ in self.rows:
            processor, own = sequence.processor, tokens[first : first + 1 + drafts]
            if own[-1] == REJECTED:
                del own[own.index(REJECTED) :]
            result = Sampled(own, error=processor.error)
            if own[-1] == NOT_FINITE and not result.error:
                result.error = "the model's logits are not finite, or the request allows no token"
                if processor.allowed or processor.bad_words:
                    result.error = "allowed_token_ids or bad_words leave no token to go on with"
                    result.bad_request = True
            if first in scores:
                wanted = sequence.job.sampling.logprobs
                result.logprobs = [scores[row] for row in range(first, first + len(own))]
                for logprobs in result.logprobs:
                    del logprobs.top_tokens[wanted:], logprobs.top_logprobs[wanted:]
            results.append(result)
            first += 1 + drafts
        return results


class Sampler:
    """It samples after every draft just as it would without one, and keeps what they agree with."""

    def __init__(
        self,
        logits: Tensor,
        every_row: Batch,
        progress: Progress,
        ops: Kernels,
        graphs: Graphs,
        grammars: Grammars,
    ) -> None:
        self._logits = logits
        self._every_row = every_row
        self._progress = progress
        self._ops = ops
        self._graphs = graphs
        self._grammars = grammars
        self._stride = -(-len(logits) // 4) * 4
        self._staging = Staging(_COLUMNS * self._stride, logits.device)
        self._tokens = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)

    def draw(self, rows: list[Row], padded: int) -> Draw:
        """The step before must have been confirmed."""
        processed: dict[int, tuple[Sequence, abc.Sequence[int]]] = {}
        scored: list[int] = []
        table: list[bytes] = []
        greedy, alternatives = True, 0
        for sequence, length, drafts, draft_tokens in rows:
            sampling = sequence.job.sampling
            sequence.processor = sequence.processor or LogitsProcessor(sequence.job, self._grammars)
            if length == len(sequence.tokens) and sequence.phase is not Phase.ENDED:
                if sequence.processor.any:
                    processed[len(table)] = sequence, draft_tokens
                if sampling.logprobs is not None:
                    scored += range(len(table), len(table) + 1 + drafts)
                    alternatives = max(alternatives, sampling.logprobs)
            top_k = sampling.top_k if 0 < sampling.top_k < self._logits.shape[1] else 0
            filters = sampling.top_p, sampling.min_p, top_k
            if sampling.temperature < MIN_TEMPERATURE:
                table += [_ROW.pack(0.0, *filters, b"", sequence.seat)] * (1 + drafts)
                continue
            greedy = False
            for position in range(length, length + 1 + drafts):
                key = xxh3_64_digest(_NOISE_KEY.pack(sampling.seed, sampling.choice, position))
                table.append(_ROW.pack(sampling.temperature, *filters, key, sequence.seat))

        host = self._staging.begin().reshape(_COLUMNS, self._stride)
        host[:, : len(table)] = np.frombuffer(b"".join(table), np.int32).reshape(-1, _COLUMNS).T
        host[:, len(table) : padded] = 0
        self._staging.send(host.size)

        if scored:
            at = upload(np.array(scored), self._logits.device)
            logprobs = self._logits[at].log_softmax(-1)
        if processed:
            process_logits(self._logits, processed, self._grammars)
        self._graphs.run(("sample", padded, greedy), partial(self.sample, padded, greedy))
        if len(table) > len(rows):
            self._graphs.run("accept", self.accept)
        scores = Scores(logprobs, self._tokens[at], alternatives) if scored else None
        return Draw(rows, download(self._tokens[: len(table)]), scored, scores)

    def accept(self) -> None:
        self._ops.accept(self._tokens, self._every_row, self._progress)

    def sample(self, rows: int, greedy: bool) -> None:
        columns = self._staging.on_device.view(_COLUMNS, self._stride)[:, :rows]
        temperature, top_p, min_p = columns[:3].view(torch.float32)
        top_k, key_low, key_high, seat = columns[3:]
        batch = SampleBatch(temperature, top_p, min_p, top_k, key_low, key_high, seat, greedy)
        self._ops.sample(self._logits[:rows], batch, self._progress.newest, self._tokens[:rows])
