"""Turns a step's logits into tokens, which stay on the device for the next step."""

import struct
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from baton.engine.grammar import Grammars
from baton.engine.graphs import Graphs
from baton.engine.logits_processor import LogitsProcessor, process_logits
from baton.engine.logprobs import Scores
from baton.engine.staging import Staging, download, upload
from baton.kernels.batch import SampleBatch
from baton.kernels.interface import NOT_FINITE, Kernels
from baton.scheduler.sequence import Phase, Sequence
from baton.scheduler.step import Sampled

MIN_TEMPERATURE = 1e-5  # below it, scaled logits overflow and the result is the greedy one anyway

_NOISE_KEY = struct.Struct("<qqq")
_ROW = struct.Struct("<fffi8si")  # a column for each tensor of SampleBatch
_COLUMNS = _ROW.size // 4


@dataclass(slots=True)
class Draw:
    """A step's tokens, on their way from the device."""

    sequences: list[Sequence]
    tokens: Tensor
    scored_rows: list[int]
    scores: Scores | None

    def read(self) -> list[Sampled]:
        results = []
        for sequence, token in zip(self.sequences, self.tokens.tolist(), strict=True):
            processor = sequence.processor
            result = Sampled([token], error=processor.error)
            if token == NOT_FINITE and not result.error:
                result.error = "the model's logits are not finite, or the request allows no token"
                if processor.allowed or processor.bad_words:
                    result.error = "allowed_token_ids or bad_words leave no token to go on with"
                    result.bad_request = True
            results.append(result)
        if self.scores:
            for row, logprobs in zip(self.scored_rows, self.scores.read(), strict=True):
                wanted = self.sequences[row].job.sampling.logprobs
                del logprobs.top_tokens[wanted:], logprobs.top_logprobs[wanted:]
                results[row].logprobs = [logprobs]
        return results


class Sampler:
    def __init__(
        self, logits: Tensor, newest: Tensor, ops: Kernels, graphs: Graphs, grammars: Grammars
    ) -> None:
        self._logits = logits
        self._newest = newest
        self._ops = ops
        self._graphs = graphs
        self._grammars = grammars
        self._stride = -(-len(logits) // 4) * 4
        self._staging = Staging(_COLUMNS * self._stride, logits.device)
        self._tokens = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)

    def draw(self, rows: list[tuple[Sequence, int]], padded: int) -> Draw:
        """Sample for each (sequence, length). The step before must have been confirmed."""
        processed: dict[int, Sequence] = {}
        scored: list[int] = []
        table: list[bytes] = []
        greedy = True
        for row, (sequence, length) in enumerate(rows):
            sampling = sequence.job.sampling
            sequence.processor = sequence.processor or LogitsProcessor(sequence.job, self._grammars)
            if length == len(sequence.tokens) and sequence.phase is not Phase.ENDED:
                if sequence.processor.any:
                    processed[row] = sequence
                if sampling.logprobs is not None:
                    scored.append(row)
            temperature, key = 0.0, b""
            if sampling.temperature >= MIN_TEMPERATURE:
                greedy, temperature = False, sampling.temperature
                key = xxh3_64_digest(_NOISE_KEY.pack(sampling.seed, sampling.choice, length))
            top_k = sampling.top_k if 0 < sampling.top_k < self._logits.shape[1] else 0
            filters = sampling.top_p, sampling.min_p, top_k
            table.append(_ROW.pack(temperature, *filters, key, sequence.seat))

        host = self._staging.begin().reshape(_COLUMNS, self._stride)
        host[:, : len(rows)] = np.frombuffer(b"".join(table), np.int32).reshape(-1, _COLUMNS).T
        host[:, len(rows) : padded] = 0
        self._staging.send(host.size)

        if scored:
            at = upload(np.array(scored), self._logits.device)
            logprobs = self._logits[at].log_softmax(-1)
        if processed:
            process_logits(self._logits, processed, self._grammars)
        self._graphs.run(("sample", padded, greedy), partial(self.sample, padded, greedy))
        scores = None
        if scored:
            most = max(rows[row][0].job.sampling.logprobs or 0 for row in scored)
            scores = Scores(logprobs, self._tokens[at], most)
        sequences = [sequence for sequence, _ in rows]
        return Draw(sequences, download(self._tokens[: len(rows)]), scored, scores)

    def sample(self, rows: int, greedy: bool) -> None:
        columns = self._staging.on_device.view(_COLUMNS, self._stride)[:, :rows]
        temperature, top_p, min_p = columns[:3].view(torch.float32)
        top_k, key_low, key_high, seat = columns[3:]
        batch = SampleBatch(temperature, top_p, min_p, top_k, key_low, key_high, seat, greedy)
        self._ops.sample(self._logits[:rows], batch, self._newest, self._tokens[:rows])
