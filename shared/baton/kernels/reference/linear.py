"""Embedding and matrix products, with the norms and activations around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch


def rms(x: Tensor, eps: float) -> Tensor:
    """In float32, over the last dimension."""
    x = x.float()
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def embed(table: Tensor, newest: Tensor, batch: Batch, out: Tensor) -> None:
    tokens = torch.where(batch.carried_from > 0, newest[batch.carried_from], batch.token)
    torch.index_select(table, 0, tokens, out=out)


def norm_linear(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.linear(rms(x, eps).to(x.dtype), weight)


def norm_swiglu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    gate, up = norm_linear(x, weight, eps).chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> None:
    residual.addmm_(x, weight.T)


def logits(x: Tensor, rows: Tensor, norm: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(F.linear((rms(x[rows], eps) * norm).to(x.dtype), weight))
