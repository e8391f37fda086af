"""A model's two ends: the token embedding, and the output head that may share its table."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Kernels, Normed
from baton.kernels.matrix import Matrix
from baton.layers.linear import Linear, Projection
from baton.loading.weights import Weights
from baton.parallel.collectives import all_reduce, broadcast, gather
from baton.parallel.rank import channels


class Embedding:
    """Ranks divide the vocabulary. The first knows the tokens, and gets all the logits."""

    def __init__(self, weights: Weights, vocab: int, hidden: int, tied: bool) -> None:
        self.vocab = vocab
        self._rank = rank = weights.rank
        part = channels(vocab)
        self._shares = [each.holds(part) for each in rank.all()]
        self._own = self._shares[rank.index]
        self._widest = max(map(len, self._shares))
        self._head: Linear | None = None  # unless it is the table
        # As in `transformers`: of tied weights either may be saved, and a head that differs wins.
        saved_head = weights.has_matrix("lm_head")
        only_head = tied and saved_head and "embed_tokens.weight" not in weights
        name = "lm_head" if only_head else "embed_tokens"
        self.table = weights.table(f"{name}.weight", vocab, hidden, rows=[self._own])
        if not tied or (saved_head and not only_head):
            rows = Projection.whole("lm_head", part)
            head = Linear.by_outputs(weights.unrounded(), [rows], hidden)
            if head.matrix.bits or not (tied and torch.equal(head.matrix.values, self.table)):
                self._head = head

    @property
    def head(self) -> Linear:
        return self._head or Linear([Matrix(self.table[: len(self._own)])])

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + (self._head.nbytes if self._head else 0)

    @property
    def gathering_bytes(self) -> int:
        """What one row's logits take on their way to the first rank."""
        if self._rank.degree == 1:
            return 0
        return 4 * self._widest * (1 + self._rank.degree * self._rank.leads)

    def add_spare_rows(self, count: int, held: bool) -> Tensor:
        """For so many ids after the vocabulary's. Returns their rows, if this rank holds them."""
        own, spares, divided = self._own, count * held, self._rank.degree > 1
        if spares or divided:
            self.table = F.pad(self.table, (0, 0, 0, spares + divided))
        if divided:
            # Each id's row here. The last one, of zeros, stands for the other ranks' ids.
            rows = torch.arange(len(self.table), dtype=torch.int32, device=self.table.device)
            self._row_of = rows[-1:].repeat(self.vocab + count)
            self._row_of[own.start : own.stop] = rows[: len(own)]
            self._row_of[self.vocab : self.vocab + spares] = rows[len(own) : -1]
        return self.table[len(own) : len(own) + spares]

    def embed(self, tokens: Tensor, scale: float, out: Tensor, ops: Kernels) -> None:
        """Of the first rank's tokens, on every rank."""
        if self._rank.degree > 1:
            broadcast(tokens, self._rank)
            tokens = self._row_of.index_select(0, tokens)
        ops.embed(self.table, scale, tokens, out)
        all_reduce(out, self._rank)

    def logits(self, x: Normed, rows: Tensor, out: Tensor, ops: Kernels) -> None:
        """Only the first rank's `out` is written."""
        if self._rank.degree == 1:
            ops.logits(x, rows, self.head.matrix, out)
            return

        def cut(flat: Tensor, share: range) -> Tensor:
            return flat[: len(rows) * len(share)].view(len(rows), len(share))

        own = out.new_empty(len(rows) * self._widest)  # a gather takes pieces of one size
        if self._own:
            ops.logits(x, rows, self.head.matrix, cut(own, self._own))
        for flat, share in zip(gather(own, self._rank), self._shares, strict=False):
            out[:, share.start : share.stop] = cut(flat, share)

    def draft(self, x: Tensor, rough: Matrix | None, out: Tensor, ops: Kernels) -> None:
        """Write each row's likeliest token. Ranks compare only their own best ones."""
        rank, head = self._rank, self.head.matrix
        if rank.degree == 1:
            ops.draft(x, head, rough, out)
            return
        offers = x.new_zeros((2, rank.degree, len(x)), dtype=torch.float32)  # which holds any id
        scores, ids = offers
        if self._own:
            best = out.new_zeros(len(x))
            ops.draft(x, head, rough, best)
            scores[rank.index] = (_some_rows(head, best).widened(scores.dtype) * x).sum(1)
            ids[rank.index] = best + self._own.start
        else:
            scores[rank.index].fill_(-torch.inf)
        all_reduce(offers, rank)
        out.copy_(ids.gather(0, scores.argmax(0, keepdim=True))[0])


def _some_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    (height, width), values = matrix.block, matrix.values.index_select(0, rows)
    scales = None if matrix.scales is None else matrix.scales.index_select(1, rows // height)
    return replace(matrix, values=values, scales=scales, block=(1, width))
