"""Reads tensors by name from a checkpoint's safetensors files, straight to the device."""

from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.parallel.rank import Rank

DUMMY_STD = 0.02


class Weights:
    def __init__(
        self, source: ModelSource, device: torch.device, dtype: torch.dtype, rank: Rank
    ) -> None:
        self.rank = rank
        self.device = device
        self.dtype = dtype
        self._dummy = source.dummy
        self._file_of = {}
        for path in source.weight_files:
            try:
                file = safe_open(path, framework="pt", device=str(device))
            except (SafetensorError, OSError) as error:
                raise SetupError(f"Cannot read {path} ({error}): download it again.") from error
            self._file_of.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def exact(self, name: str, *shape: int) -> Tensor:
        """In float32, for small tensors and for those that are changed before use."""
        return self._read(name, shape, torch.float32)

    def matrix(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, self.dtype)

    def one_of(self, name: str, index: int, *shape: int) -> Tensor:
        """One matrix from a stack of them, in float32, without reading the rest."""
        if self._dummy:
            return self.exact(f"{name}.{index}", *shape[1:])
        return self._file(name, shape).get_slice(name)[index].to(self.device, torch.float32)

    def fuse(self, norm: Tensor, *matrices: Tensor) -> Tensor:
        """One matrix for several projections of the same input, with that input's norm weight."""
        return torch.cat([(matrix * norm).to(self.dtype) for matrix in matrices])

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._dummy:
            # Seeded by name, so that every worker makes the same weights.
            seed = torch.Generator(self.device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
            tensor = torch.empty(shape, device=self.device, dtype=dtype)
            return tensor.normal_(std=DUMMY_STD, generator=seed)
        return self._file(name, shape).get_tensor(name).to(dtype)

    def _file(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._file_of:
            raise SetupError(f"The checkpoint has no tensor {name}: check that it is complete.")
        stored = self._file_of[name].get_slice(name).get_shape()
        if stored != list(shape):
            raise SetupError(
                f"{name} has shape {stored} where config.json implies {list(shape)}: "
                "use the config that came with these weights."
            )
        return self._file_of[name]
