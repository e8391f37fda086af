"""The layers that families share. Each adds its result to the residual stream in place."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.cache.layout import CacheTensor
from baton.kernels.batch import JOURNAL_STEPS, Batch
from baton.kernels.interface import (
    AttentionSpec,
    DeltaNetMemory,
    DeltaNetSpec,
    ExpertsSpec,
    Kernels,
    Mamba2Spec,
    Residual,
)

Views = dict[str, Tensor]  # by the layout's names: [pages, slots or seats, layers, ...]


class Layer(Protocol):
    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None: ...


@dataclass
class SwiGLU:
    gate_up: Tensor
    down: Tensor
    eps: float

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        ops.add_linear(residual, ops.norm_swiglu(residual, self.gate_up, self.eps), self.down)


@dataclass
class Experts:
    spec: ExpertsSpec

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        ops.add_experts(residual, self.spec)


@dataclass
class Attention:
    index: int  # among the model's attention layers
    spec: AttentionSpec
    project: Tensor
    output: Tensor

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        x = ops.norm_linear(residual, self.project, self.spec.eps)
        keys, values = views["keys"][:, self.index], views["values"][:, self.index]
        ops.add_linear(residual, ops.attention(x, self.spec, keys, values, batch), self.output)

    def paged(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        shape = (self.spec.kv_heads, self.spec.head_dim)
        return CacheTensor("keys", dtype, layers, shape), CacheTensor(
            "values", dtype, layers, shape
        )


@dataclass
class DeltaNet:
    index: int  # among the model's DeltaNet layers
    spec: DeltaNetSpec
    project: Tensor
    output: Tensor

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        x = ops.norm_linear(residual, self.project, self.spec.eps)
        memory = self.memory(views, self.index)
        ops.add_linear(residual, ops.delta_net(x, self.spec, memory, batch), self.output)

    @staticmethod
    def memory(views: Views, layer: int | slice) -> DeltaNetMemory:
        names = ("state", "window", "new_inputs", "new_keys", "new_updates", "new_decays")
        return DeltaNetMemory(*(views[name][:, layer] for name in names))

    def slot(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec = self.spec
        state = (spec.value_heads, spec.value_dim, spec.key_dim)
        return (
            CacheTensor("state", "float32", layers, state),
            CacheTensor("window", dtype, layers, (len(spec.conv) - 1, spec.channels)),
        )

    def journal(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec, steps = self.spec, JOURNAL_STEPS
        return (
            CacheTensor("new_inputs", dtype, layers, (len(spec.conv), spec.channels)),
            CacheTensor("new_keys", "float32", layers, (spec.key_heads, steps, spec.key_dim)),
            CacheTensor(
                "new_updates", "float32", layers, (spec.value_heads, steps, spec.value_dim)
            ),
            CacheTensor("new_decays", "float32", layers, (spec.value_heads, steps)),
        )


@dataclass
class Mamba2:
    index: int  # among the model's Mamba-2 layers
    spec: Mamba2Spec
    project: Tensor
    output: Tensor
    eps: float  # of the input's norm

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        x = ops.norm_linear(residual, self.project, self.eps)
        states, windows = views["state"][:, self.index], views["window"][:, self.index]
        ops.add_linear(residual, ops.mamba2(x, self.spec, states, windows, batch), self.output)

    def slot(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec = self.spec
        return (
            CacheTensor("state", "float32", layers, (spec.heads, spec.head_dim, spec.state_dim)),
            CacheTensor("window", dtype, layers, (len(spec.conv) - 1, spec.channels)),
        )

    def journal(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        return ()
