"""LoRA adapters as the kernels read them. Each adds B A x to the product of the rows that use it.

The device has a fixed number of places for adapters, counted from 1, so one CUDA graph serves any
mix of them. Place 0 stands for no adapter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # sizing reads this module, and the launcher starts without torch
    from torch import Tensor

RANK_BLOCK = 16  # ranks are filled up with zeros to a multiple of this, the least that MMA takes


class LoraStack(NamedTuple):
    """What the adapters in all places have for one product, which may fuse several modules."""

    a: Tensor  # [places, modules, rank, inputs]
    b: Tensor  # [places, rank / RANK_BLOCK, outputs, RANK_BLOCK], with the adapter's scale in it
    module: Tensor  # [outputs] int32: whose A each row of B goes with
    blocks: Tensor  # [1 + places] int32: how many blocks of ranks are in use. The first is 0


class Lora(NamedTuple):
    stack: LoraStack
    place: Tensor  # [rows] int32: each row's adapter
