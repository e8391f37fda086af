"""A rank's share of the LoRA adapters: the places on its device, and copies in host memory.

An adapter is one run of numbers, laid out alike in both, so that one copy brings it to a place.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.lora import RANK_BLOCK, LoraStack
from baton.layers.linear import Linear, Share
from baton.loading.adapter import Factors, StoredAdapter, module_key
from baton.models.model import Model


class PackedAdapter(NamedTuple):
    weights: Tensor
    blocks: Tensor  # [linears] as in `LoraStack`


class AdapterPool:
    def __init__(self, model: Model, places: int, max_rank: int) -> None:
        """Gives each Linear of the model's layers its part of the places."""
        self._model = model
        self._max_rank = max_rank
        self._linears = _linears(model)
        rank = max_rank + -max_rank % RANK_BLOCK
        self._shapes = [shape for linear in self._linears for shape in _shapes(linear, rank)]
        size = sum(shape.numel() for shape in self._shapes)
        self._weights = torch.zeros((places, size), dtype=model.dtype, device=model.device)
        # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
        width = places + 1 + -(places + 1) % 4
        self._blocks = self._weights.new_zeros((len(self._linears), width), dtype=torch.int32)
        for (linear, a, b), blocks in zip(self._parts(self._weights), self._blocks, strict=True):
            numbers = [linear.modules.index(share.module) for share in linear.shares]
            rows = torch.tensor([share.outputs for share in linear.shares])
            module = torch.tensor(numbers, dtype=torch.int32).repeat_interleave(rows)
            linear.adapters = LoraStack(a, b, module.to(model.device), blocks)

    @property
    def largest_file(self) -> int:
        """Of an adapter that may fit, in float32, with room for a tower that is not served."""
        shapes = {each.module: each.shape for linear in self._linears for each in linear.shares}
        return sum(map(sum, shapes.values())) * self._max_rank * 4 + (1 << 30)

    def pack(self, adapter: StoredAdapter) -> PackedAdapter:
        """Safe on any thread. Raises SetupError for an adapter that it cannot apply exactly."""
        self._check_modules(adapter)
        weights = torch.zeros((1, self._weights.shape[1]), dtype=self._weights.dtype)
        blocks = torch.zeros(len(self._linears), dtype=torch.int32)
        for number, (linear, (a,), (b,)) in enumerate(self._parts(weights)):
            own_rows = b.split([share.outputs for share in linear.shares], dim=1)
            for share, rows in zip(linear.shares, own_rows, strict=True):
                if factors := adapter.factors.get(module_key(share.module)):
                    used = self._write(factors, share, a[linear.modules.index(share.module)], rows)
                    blocks[number].clamp_(min=used)
        if self._weights.is_cuda:
            with torch.cuda.device(self._weights.device):
                weights, blocks = weights.pin_memory(), blocks.pin_memory()
        return PackedAdapter(weights[0], blocks)

    def put(self, place: int, adapter: PackedAdapter) -> None:
        """It is queued like a step, so the steps before it still find what was there."""
        self._weights[place - 1].copy_(adapter.weights, non_blocking=True)
        self._blocks[:, place] = adapter.blocks.to(self._blocks.device, non_blocking=True)

    def _parts(self, weights: Tensor) -> Iterator[tuple[Linear, Tensor, Tensor]]:
        runs = weights.split([shape.numel() for shape in self._shapes], dim=1)
        views = [run.unflatten(1, shape) for run, shape in zip(runs, self._shapes, strict=True)]
        return zip(self._linears, views[::2], views[1::2], strict=True)

    def _check_modules(self, adapter: StoredAdapter) -> None:
        known = {module_key(module) for linear in self._linears for module in linear.modules}
        for name, factors in adapter.factors.items():
            if name.startswith("visual."):
                if self._model.vision:
                    raise SetupError(
                        f"It adapts the vision tower, in {factors.module}, which Baton does not: "
                        "serve text alone with --language-model-only, or merge it into its model."
                    )
            elif name.endswith(".kv_b_proj"):
                raise SetupError(
                    f"It adapts {factors.module}, which latent attention absorbs into its queries "
                    "and results: train it without that module, or merge it into its model."
                )
            elif name.endswith(".o_a_proj"):
                raise SetupError(
                    f"It adapts {factors.module}, which is a matrix for each group of heads: "
                    "train it without that module, or merge it into its model."
                )
            elif name not in known:
                raise SetupError(
                    f"It adapts {factors.module}, which is no attention, feed-forward or recurrent "
                    "projection of this model: check its base model, or merge it into that."
                )

    def _write(self, factors: Factors, share: Share, a: Tensor, b: Tensor) -> int:
        """Fill in one projection's part. Returns the blocks of ranks that it takes."""
        rank, shape = len(factors.a), (len(factors.b), factors.a.shape[1])
        if shape != share.shape:
            raise SetupError(
                f"Its {factors.module} is for a matrix of {list(shape)}, and this model's is "
                f"{list(share.shape)}: it was trained on another model."
            )
        if rank > self._max_rank:
            raise SetupError(
                f"Its {factors.module} has rank {rank}, which is over --max-lora-rank "
                f"{self._max_rank}: raise that."
            )
        a[:rank] = factors.a[:, share.columns.start : share.columns.stop]
        rows = torch.cat([factors.b[span.start : span.stop] for span in share.rows])
        blocks = (rows.float() * factors.scale).split(RANK_BLOCK, dim=1)
        for target, block in zip(b, blocks, strict=False):
            target[:, : block.shape[1]] = block
        # Rows of other adapters meet these numbers too, multiplied by zero.
        if not (a.isfinite().all() and b.isfinite().all()):
            raise SetupError(f"Its {factors.module} has numbers that are not finite in {a.dtype}.")
        return len(blocks)


def block_bytes(model: Model) -> int:
    """What a place takes for each block of ranks."""
    shapes = (shape for linear in _linears(model) for shape in _shapes(linear, RANK_BLOCK))
    return sum(shape.numel() for shape in shapes) * model.dtype.itemsize


def _linears(model: Model) -> list[Linear]:
    """A draft head runs without adapters."""
    return [linear for layer in model.body.layers for linear in layer.linears]


def _shapes(linear: Linear, rank: int) -> tuple[torch.Size, torch.Size]:
    """Of A and of B, in one place."""
    outputs, inputs = sum(share.outputs for share in linear.shares), linear.matrices[0].inputs
    return (
        torch.Size((len(linear.modules), rank, inputs)),
        torch.Size((rank // RANK_BLOCK, outputs, RANK_BLOCK)),
    )
