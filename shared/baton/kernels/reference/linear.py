"""Embedding and matrix products, with the norms and activations around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.interface import Residual


def rms(x: Tensor, eps: float) -> Tensor:
    """In float32, over the last dimension."""
    x = x.float()
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def embed(table: Tensor, newest: Tensor, batch: Batch, out: Tensor) -> None:
    tokens = torch.where(batch.carried_from > 0, newest[batch.carried_from], batch.token)
    torch.index_select(table, 0, tokens, out=out)


def norm_linear(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    return F.linear(rms(residual.values, eps).to(weight.dtype), weight)


def norm_swiglu(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    gate, up = norm_linear(residual, weight, eps).chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def add_linear(residual: Residual, x: Tensor, weight: Tensor) -> None:
    residual.values.addmm_(x, weight.T)


def logits(x: Tensor, rows: Tensor, norm: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(F.linear((rms(x[rows], eps) * norm).to(x.dtype), weight))
