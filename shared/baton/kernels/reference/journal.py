"""The journal of a recurrent layer: what decode rows append to it, and what that adds up to."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.recurrent import RecurrentMemory


class Cursors(NamedTuple):
    """One for each of some rows."""

    seats: Tensor
    slots: Tensor
    steps: Tensor  # entries in the journal


def row_tokens(batch: Batch) -> Iterator[tuple[Tensor, Cursors]]:
    """The first token of every decode row, then the second of those that have one, and so on."""
    lengths = batch.row_start.diff()
    for nth in range(int(lengths.max()) if len(lengths) else 0):
        rows = (lengths > nth).nonzero()[:, 0]
        at = Cursors(batch.row_seat[rows], batch.row_slot[rows], batch.row_journaled[rows] + nth)
        yield batch.row_start[rows] + nth, at


def decayed(memory: RecurrentMemory, at: Cursors) -> Tensor:
    """G of each row."""
    last = memory.decays[at.seats, :, at.steps - 1]
    return torch.where(at.steps > 0, last.movedim(0, -1), 0).movedim(-1, 0)


def state_at(memory: RecurrentMemory, at: Cursors) -> Tensor:
    """S of each row."""
    seats, slots, steps = at
    _, heads, entries, _ = memory.updates.shape
    # Later entries may hold anything, NaN too, so they are selected away and not multiplied by 0.
    kept = (torch.arange(entries, device=steps.device) < steps[:, None])[:, None, :, None]
    # The last dimension of these is 1, or the keys' channels.
    decays = memory.decays[seats].view(len(seats), heads, entries, -1)
    total = decayed(memory, at).reshape(len(seats), heads, 1, -1)
    keys = memory.keys[seats].repeat_interleave(heads // memory.keys.shape[1], dim=1)
    faded = torch.where(kept, keys * (total - decays).exp(), 0)
    change = torch.where(kept, memory.updates[seats], 0).mT @ faded
    return change.addcmul_(memory.state[slots], total.exp())


def window_at(window: Tensor, ring: Tensor, at: Cursors) -> Tensor:
    """Each row's last inputs: from the journal's ring, and before its first step from the slot."""
    step = at.steps[:, None] + torch.arange(-window.shape[1], 0, device=window.device)
    newer = ring[at.seats[:, None], step % ring.shape[1]]
    older = window[at.slots[:, None], step.clamp(max=-1)]
    return torch.where(step[..., None] >= 0, newer, older)


def append(
    memory: RecurrentMemory, at: Cursors, key: Tensor, update: Tensor, decay: Tensor
) -> None:
    memory.keys[at.seats, :, at.steps] = key
    memory.updates[at.seats, :, at.steps] = update
    memory.decays[at.seats, :, at.steps] = decay


def settle_state(memory: RecurrentMemory, journals: Tensor) -> None:
    at = Cursors(*journals.unbind(1))
    for layer in range(memory.state.shape[1]):
        own = RecurrentMemory(*(pool[:, layer] for pool in memory))
        own.state[at.slots] = state_at(own, at)


def settle_window(window: Tensor, ring: Tensor, journals: Tensor) -> None:
    at = Cursors(*journals.unbind(1))
    for layer in range(window.shape[1]):
        window[at.slots, layer] = window_at(window[:, layer], ring[:, layer], at)
