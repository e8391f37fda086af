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


def convolve_rows(x: Tensor, taps: Tensor, windows: Tensor, batch: Batch) -> Tensor:
    """The decode rows' sums, in float32. Each row's last inputs are left in its slot's window."""
    slots = batch.row_slot[: len(x)]
    history = torch.cat([windows[slots], x[:, None]], dim=1)
    windows[slots] = history[:, 1:]
    return (history * taps).sum(1)


def convolve_chunks(x: Tensor, taps: Tensor, windows: Tensor, batch: Batch) -> Tensor:
    """The same for each segment. Tokens outside the chunks get 0."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for at, read, write in segments(batch):
        history, length = torch.cat([read_slot(windows, read), x[at]]), at.stop - at.start
        for back, tap in enumerate(taps):
            out[at].addcmul_(history[back : back + length], tap)
        windows[write] = history[length:]
    return out
