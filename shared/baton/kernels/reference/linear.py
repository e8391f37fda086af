"""Embedding and matrix products, with the norms and activations around them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Normed
from baton.kernels.lora import Lora
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation
from baton.kernels.reference.lora import add_lora

# For float32 torch defaults to MKL, which takes up to twice as long as oneDNN on AMD's processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_ONEDNN_MIN_WEIGHTS = 1 << 18  # a smaller product does not repay the longer call


def product(x: Tensor, matrix: Matrix) -> Tensor:
    weight = matrix.widened(x.dtype)
    large = weight.numel() >= _ONEDNN_MIN_WEIGHTS
    if _HAS_ONEDNN and large and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


def rms(x: Tensor, eps: float) -> Tensor:
    """In float32, over the last dimension."""
    x = x.float()
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def normalize(x: Normed) -> Tensor:
    return rms(x.values, x.norm.eps).mul_(x.norm.weight).to(x.values.dtype)


def embed(table: Tensor, scale: float, tokens: Tensor, out: Tensor) -> None:
    torch.mul(table[tokens], scale, out=out)


def linear(x: Normed, matrices: Sequence[Matrix], lora: Lora | None = None) -> Tensor:
    normed = normalize(x)
    products = [product(normed, matrix) for matrix in matrices]
    out = torch.cat(products, dim=1) if len(products) > 1 else products[0]
    if lora:
        add_lora(out, normed, lora)
    return out


def linear_activated(
    x: Normed, matrix: Matrix, activation: Activation, lora: Lora | None = None
) -> Tensor:
    return activate(linear(x, [matrix], lora), activation)


def linear_each(x: Tensor, matrices: Tensor, loras: Sequence[Lora | None]) -> Tensor:
    inputs = x.unflatten(1, (len(matrices), -1)).transpose(0, 1)
    out = inputs @ matrices.mT
    for result, own, lora in zip(out, inputs, loras, strict=True):
        if lora:
            add_lora(result, own, lora)
    return out


def activate(x: Tensor, activation: Activation, limit: float | None = None) -> Tensor:
    if activation == "relu2":
        return x.relu().square_()
    gate, up = x.chunk(2, dim=-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate).mul_(up)


def add_linear(
    out: Normed, x: Tensor, matrix: Matrix, scale: float, lora: Lora | None = None
) -> None:
    if x.dtype == torch.float32:
        out.values.add_(product(x, matrix), alpha=scale)
    else:
        out.values.addmm_(x, matrix.widened(x.dtype).T, alpha=scale)  # which rounds only once
    if lora:
        add_lora(out.values, x, lora, scale)


def logits(x: Normed, rows: Tensor, matrix: Matrix, out: Tensor) -> None:
    out.copy_(linear(Normed(x.values[rows], x.norm), [matrix]))


def draft(x: Tensor, head: Matrix, rough: Matrix | None, out: Tensor) -> None:
    out.copy_(product(x, head).argmax(-1))
