"""Moves small arrays to the device without ever waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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
        self.on_device[:size].copy_(self._hosts[0][:size], non_blocking=True)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Valid once the work queued so far has ended."""
    return tensor.to("cpu", non_blocking=True, copy=True)
