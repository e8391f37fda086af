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
from baton.parallel.rank import Part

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
        ops.add_experts(residual, residual.values, self.spec)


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
        shape, heads = (self.spec.kv_heads, self.spec.head_dim), (Part(self.spec.kv_heads),)
        names = "keys", "values"
        return tuple(CacheTensor(name, dtype, layers, shape, parts=heads) for name in names)


@dataclass
class DeltaNet:
    index: int  # among the model's DeltaNet layers
    spec: DeltaNetSpec
    project: Tensor
    output: Tensor

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        spec, memory = self.spec, self.memory(views, self.index)
        width = spec.channels + spec.value_heads * (spec.value_dim + 2)
        x = ops.norm_linear(residual, self.project, spec.eps)[:, :width]
        ops.add_linear(residual, ops.delta_net(x, spec, memory, batch), self.output)

    @property
    def channels(self) -> tuple[Part, ...]:
        keys = Part(self.spec.key_heads, self.spec.key_dim)
        return keys, keys, Part(self.spec.value_heads, self.spec.value_dim)

    @staticmethod
    def memory(views: Views, layer: int | slice) -> DeltaNetMemory:
        names = ("state", "window", "new_inputs", "new_keys", "new_updates", "new_decays")
        return DeltaNetMemory(*(views[name][:, layer] for name in names))

    def slot(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec = self.spec
        state = spec.value_heads, spec.value_dim, spec.key_dim
        return (
            _by_head("state", layers, *state),
            _inputs("window", dtype, layers, len(spec.conv) - 1, self.channels),
        )

    def journal(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec, steps = self.spec, JOURNAL_STEPS
        return (
            _inputs("new_inputs", dtype, layers, len(spec.conv), self.channels),
            _by_head("new_keys", layers, spec.key_heads, steps, spec.key_dim),
            _by_head("new_updates", layers, spec.value_heads, steps, spec.value_dim),
            _by_head("new_decays", layers, spec.value_heads, steps),
        )


@dataclass
class Mamba2:
    index: int  # among the model's Mamba-2 layers
    spec: Mamba2Spec
    project: Tensor
    output: Tensor
    eps: float  # of the input's norm

    def __call__(self, residual: Residual, batch: Batch, views: Views, ops: Kernels) -> None:
        spec, width = self.spec, self.spec.inner + self.spec.channels + self.spec.heads
        x = ops.norm_linear(residual, self.project, self.eps)[:, :width]
        states, windows = views["state"][:, self.index], views["window"][:, self.index]
        y = ops.mamba2(x, spec, states, windows, batch)
        ops.add_linear(residual, ops.gated_norm(y, x[:, : spec.inner], spec), self.output)

    @property
    def channels(self) -> tuple[Part, ...]:
        groups = Part(self.spec.groups, self.spec.state_dim)
        return Part(self.spec.heads, self.spec.head_dim), groups, groups

    def slot(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        spec = self.spec
        return (
            _by_head("state", layers, spec.heads, spec.head_dim, spec.state_dim),
            _inputs("window", dtype, layers, len(spec.conv) - 1, self.channels),
        )

    def journal(self, layers: int, dtype: str) -> tuple[CacheTensor, ...]:
        return ()


def _by_head(name: str, layers: int, heads: int, *rest: int) -> CacheTensor:
    return CacheTensor(name, "float32", layers, (heads, *rest), parts=(Part(heads),))


def _inputs(
    name: str, dtype: str, layers: int, tokens: int, parts: tuple[Part, ...]
) -> CacheTensor:
    """A convolution's inputs for some tokens."""
    channels = sum(part.heads * part.width for part in parts)
    return CacheTensor(name, dtype, layers, (tokens, channels), parts=parts, axis=1)
