"""The short causal convolution in front of a recurrent layer, and the walk over segments."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.reference.journal import row_tokens, window_at


def segments(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Each segment's tokens, the slot that it reads and the slot that it writes, in order."""
    starts = batch.chunk_start.tolist()
    for round in range(batch.shape.rounds):
        lengths = batch.segment_length[round].tolist()
        reads, writes = batch.segment_read[round].tolist(), batch.segment_write[round].tolist()
        for chunk, (length, read, write) in enumerate(zip(lengths, reads, writes, strict=True)):
            if length:
                yield slice(starts[chunk], starts[chunk] + length), read, write
                starts[chunk] += length


def read_slot(pool: Tensor, slot: int) -> Tensor:
    return torch.zeros_like(pool[0]) if slot < 0 else pool[slot]


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, window: Tensor, ring: Tensor, batch: Batch
) -> Tensor:
    found = sums(x, taps, window, ring, batch)
    return (found if bias is None else F.silu(found + bias)).to(x.dtype)


def sums(x: Tensor, taps: Tensor, window: Tensor, ring: Tensor, batch: Batch) -> Tensor:
    """In float32. A decode row's inputs go to its ring, and a segment's last ones to its slot."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for tokens, at in row_tokens(batch):
        history = torch.cat([window_at(window, ring, at), x[tokens, None]], dim=1)
        ring[at.seats, at.steps % ring.shape[1]] = history[:, -1]
        out[tokens] = (history * taps).sum(1)
    for own, read, write in segments(batch):
        history, length = torch.cat([read_slot(window, read), x[own]]), own.stop - own.start
        for back, tap in enumerate(taps):
            out[own].addcmul_(history[back : back + length], tap)
        window[write] = history[length:]
    return out
