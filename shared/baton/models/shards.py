"""Cuts a whole layer down to one rank's share: some heads, or a slice of the inner dimension."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.models.layers import Attention, DeltaNet, Experts, Layer, Mamba2, SwiGLU
from baton.parallel.rank import Part, Rank

ALIGNED_ROWS = 8  # of a projection, so that each row of its result starts at a multiple of 16 bytes


def shard(layer: Layer, rank: Rank) -> Layer:
    match layer:
        case SwiGLU():
            gate_up, down = _inner(layer.gate_up, layer.down, rank)
            return replace(layer, gate_up=gate_up, down=down)
        case Experts():
            gate_up, down = _inner(layer.spec.gate_up, layer.spec.down, rank)
            return Experts(replace(layer.spec, gate_up=gate_up, down=down))
        case Attention():
            return _attention(layer, rank)
        case DeltaNet():
            return _delta_net(layer, rank)
        case Mamba2():
            return _mamba2(layer, rank)
    raise TypeError(f"{type(layer).__name__} has no rule for tensor parallelism")


def _cut(tensor: Tensor, axis: int, rank: Rank, *parts: Part) -> Tensor:
    return torch.cat([tensor.narrow(axis, *span) for span in rank.spans(parts)], axis)


def _projection(matrix: Tensor, rank: Rank, *parts: Part) -> Tensor:
    """Gates have one row for each head, and a rank may have too few heads to end in line."""
    own = _cut(matrix, 0, rank, *parts)
    return F.pad(own, (0, 0, 0, -len(own) % ALIGNED_ROWS))


def _inner(gate_up: Tensor, down: Tensor, rank: Rank) -> tuple[Tensor, Tensor]:
    inner = Part(down.shape[-1])
    rank.count(inner.heads, "feed-forward channels")
    return _cut(gate_up, -2, rank, inner, inner), _cut(down, -1, rank, inner)


def _attention(layer: Attention, rank: Rank) -> Attention:
    spec = layer.spec
    q, kv = Part(spec.heads, spec.head_dim), Part(spec.kv_heads, spec.head_dim)
    own = replace(
        spec,
        heads=rank.count(spec.heads, "attention heads"),
        kv_heads=rank.count(spec.kv_heads, "KV heads", copies=True),
    )
    project = _cut(layer.project, 0, rank, q, kv, kv, *[q] * spec.gated)
    return replace(layer, spec=own, project=project, output=_cut(layer.output, 1, rank, q))


def _delta_net(layer: DeltaNet, rank: Rank) -> DeltaNet:
    spec = layer.spec
    values, gate = Part(spec.value_heads, spec.value_dim), Part(spec.value_heads)
    own = replace(
        spec,
        value_heads=rank.count(spec.value_heads, "DeltaNet value heads"),
        key_heads=rank.count(spec.key_heads, "DeltaNet key heads", copies=True),
        conv=_cut(spec.conv, 1, rank, *layer.channels),
        decay_rate=_cut(spec.decay_rate, 0, rank, gate),
        dt_bias=_cut(spec.dt_bias, 0, rank, gate),
    )
    project = _projection(layer.project, rank, *layer.channels, values, gate, gate)
    return replace(layer, spec=own, project=project, output=_cut(layer.output, 1, rank, values))


def _mamba2(layer: Mamba2, rank: Rank) -> Mamba2:
    spec = layer.spec
    inner, gate = Part(spec.heads, spec.head_dim), Part(spec.heads)
    own = replace(
        spec,
        heads=rank.count(spec.heads, "Mamba heads"),
        groups=rank.count(spec.groups, "Mamba groups", copies=True),
        sharers=max(rank.degree // spec.groups, 1),
        conv=_cut(spec.conv, 1, rank, *layer.channels),
        conv_bias=_cut(spec.conv_bias, 0, rank, *layer.channels),
        decay_rate=_cut(spec.decay_rate, 0, rank, gate),
        dt_bias=_cut(spec.dt_bias, 0, rank, gate),
        skip=_cut(spec.skip, 0, rank, gate),
        norm=_cut(spec.norm, 0, rank, inner),
    )
    project = _projection(layer.project, rank, inner, *layer.channels, gate)
    return replace(layer, spec=own, project=project, output=_cut(layer.output, 1, rank, inner))
