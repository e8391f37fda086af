"""The short causal convolution in front of a recurrent layer, and the walk over segments."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.kernels.batch import Batch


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


def convolve(x: Tensor, taps: Tensor, windows: Tensor, batch: Batch) -> Tensor:
    """The sums, in float32. Each sequence's last inputs are left in its slot's window."""
    out = torch.zeros_like(x, dtype=torch.float32)
    if rows := int(batch.row_count):
        slots = batch.row_slot[:rows]
        history = torch.cat([windows[slots], x[:rows, None]], dim=1)
        out[:rows], windows[slots] = (history * taps).sum(1), history[:, 1:]
    for at, read, write in segments(batch):
        history, length = torch.cat([read_slot(windows, read), x[at]]), at.stop - at.start
        for back, tap in enumerate(taps):
            out[at].addcmul_(history[back : back + length], tap)
        windows[write] = history[length:]
    return out
