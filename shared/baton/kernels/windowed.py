"""What the kernels of DeepSeek-V4's attention take and give.

A token has one vector that is all heads' key and value. It attends to those of a window of tokens,
and to entries, into which a compressor pools the tokens of each finished group. RoPE turns the last
channels of all of them, in neighbouring pairs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch

LEAST_PEAK = 1e-4  # that a block of an FP8 entry is scaled for


class History(NamedTuple):
    """A vector for each of a sequence's last tokens. For settling, layers are the second dimension.

    A decode row leaves the ring alone, so a rejected draft has overwritten nothing.
    """

    ring: Tensor  # [slots, size, channels], at position % size
    journal: Tensor  # [seats, steps, channels], from the first position that the ring lacks


class Entries(NamedTuple):
    """Each is [pages, entries, channels]. In FP8, a block is as wide as the channels that turn."""

    values: Tensor  # in FP8, only the channels that do not turn
    exponents: Tensor | None = None  # of each block's scale, as in float32, in uint8
    turned: Tensor | None = None  # in the model's dtype


class WindowMemory(NamedTuple):
    window: History
    began: Tensor  # [seats, 1] int32: the position of the journals' first step
    tail: History | None  # of all the compressors' inputs
    entries: Entries | None
    index_keys: Tensor | None  # [pages, entries, channels]


class Compressor(NamedTuple):
    """Its input is values and then gates. An entry is each channel's softmax over a group.

    Where groups overlap, both are twice as wide: their first halves count in the next group.
    """

    bias: Tensor  # [tokens in a group, channels of the gates] float32
    norm: Tensor  # [dim] float32

    @property
    def groups(self) -> int:
        """That an entry is made from."""
        return self.bias.shape[1] // len(self.norm)


@dataclass(slots=True)
class WindowSpec:
    """One layer. Its input holds, side by side, the key and each compressor's input."""

    norm: Tensor  # [dim] float32, of the key
    sinks: Tensor  # [heads] float32: one more score, whose value is zero
    eps: float
    rotation: Tensor  # as in AttentionSpec
    longest: int  # the most tokens in a sequence
    compressor: Compressor | None = None
    index_compressor: Compressor | None = None
    fp8: bool = False  # the window's keys are rounded as the entries are
    first_position: int = 0  # as in AttentionSpec

    @property
    def ratio(self) -> int:
        """Tokens to an entry."""
        return len(self.compressor.bias) if self.compressor else 0


def origins(batch: Batch) -> Tensor:
    """[tokens, 5]: where each token finds its sequence's past. All layers of a step share it.

    The columns are its slot, its seat or 0, the first position that its slot lacks, the index in
    the batch of its row's or chunk's first token, and where in `pages` its pages begin. Padding is
    at position 0, and so has no past.
    """
    if batch.origins is None:
        began = batch.row_position - batch.row_journaled
        runs = [(batch.row_slot, batch.row_seat, began, batch.row_start[:-1], batch.row_pages)]
        if batch.shape.chunks:
            slots, seats = batch.segment_read[0].clamp(min=0), torch.zeros_like(batch.chunk_start)
            runs += [(slots, seats, batch.chunk_position, batch.chunk_start, batch.chunk_pages)]
        table = F.pad(torch.cat([torch.stack(each, dim=1) for each in runs]), (0, 0, 0, 1))
        ends = torch.cat([batch.row_start.diff(), batch.chunk_length]).cumsum(0)
        tokens = torch.arange(batch.shape.tokens, device=ends.device)
        batch.origins = table[torch.searchsorted(ends, tokens, right=True)]
    return batch.origins
