"""Moves a step's small arrays to and from the device without ever waiting for it."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# torch does not know that a kernel uses these, and would give their memory to the next.
_in_use: deque[tuple[torch.cuda.Event, Tensor]] = deque()


class Staging:
    """An int32 buffer at a fixed address, so that graphs can read it, filled from the host.

    The host's side alternates between two buffers: one step is written while the last is copied.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.on_device = torch.zeros(size, dtype=torch.int32, device=device)
        pinned = device.type == "cuda"
        self._size = 0
        self._hosts = [torch.zeros(size, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]

    def begin(self) -> NDArray[np.int32]:
        self._hosts.reverse()
        return self._hosts[0].numpy()

    def sent(self) -> bytes:
        return self._hosts[0].numpy()[: self._size].tobytes()

    def send(self, size: int) -> None:
        self._size = size
        copy(self.on_device[:size], self._hosts[0][:size])


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = tensor.contiguous().pin_memory()
    copy(on_device := torch.empty_like(pinned, device=device), pinned)
    _hold(pinned)
    return on_device


def download(tensor: Tensor) -> Tensor:
    """Valid once the work queued so far has ended."""
    if not tensor.is_cuda:
        return tensor.clone()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copy(pinned, tensor.contiguous())
    _hold(pinned)
    return pinned


def copy(target: Tensor, source: Tensor) -> None:
    if target.is_cuda or source.is_cuda:
        from baton.kernels.cuda.copy import copy_words

        copy_words(target, source)
    else:
        target.copy_(source)


def _hold(pinned: Tensor) -> None:
    while _in_use and _in_use[0][0].query():
        _in_use.popleft()
    _in_use.append((torch.cuda.current_stream().record_event(), pinned))
