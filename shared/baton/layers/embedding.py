"""A model's two ends: the token embedding, and the output head that may share its table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.matrix import Matrix
from baton.layers.linear import Linear
from baton.loading.weights import Weights


class Embedding:
    """Only the first rank embeds and samples. The others have tables of no rows."""

    def __init__(self, weights: Weights, vocab: int, hidden: int, tied: bool) -> None:
        self.vocab = vocab
        self._head: Linear | None = None  # unless it is the table
        if not weights.rank.leads:
            self.table = torch.empty((0, hidden), dtype=weights.dtype, device=weights.device)
            return
        # As in `transformers`: of tied weights either may be saved, and a head that differs wins.
        saved_head = weights.has_matrix("lm_head")
        only_head = tied and saved_head and "embed_tokens.weight" not in weights
        name = "lm_head" if only_head else "embed_tokens"
        self.table = weights.table(f"{name}.weight", vocab, hidden)
        if not tied or (saved_head and not only_head):
            head = Linear.whole(weights.unrounded(), "lm_head", vocab, hidden)
            if head.matrix.bits or not (tied and torch.equal(head.matrix.values, self.table)):
                self._head = head

    @property
    def head(self) -> Linear:
        return self._head or Linear([Matrix(self.table[: self.vocab])])

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + (self._head.nbytes if self._head else 0)

    def add_spare_rows(self, count: int) -> Tensor:
        self.table = F.pad(self.table, (0, 0, 0, count))
        return self.table[self.vocab :]
