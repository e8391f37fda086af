"""Embedding and matrix products, with the norms and activations around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.interface import Residual

# For float32 torch defaults to MKL, which takes up to twice as long as oneDNN on AMD's processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_ONEDNN_MIN_WEIGHTS = 1 << 18  # a smaller product does not repay the longer call


def _product(x: Tensor, weight: Tensor) -> Tensor:
    large = weight.numel() >= _ONEDNN_MIN_WEIGHTS
    if _HAS_ONEDNN and large and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


def rms(x: Tensor, eps: float) -> Tensor:
    """In float32, over the last dimension."""
    x = x.float()
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def embed(table: Tensor, newest: Tensor, batch: Batch, out: Tensor) -> None:
    tokens = torch.where(batch.carried_from > 0, newest[batch.carried_from], batch.token)
    torch.index_select(table, 0, tokens, out=out)


def norm_linear(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    return _product(rms(residual.values, eps).to(weight.dtype), weight)


def norm_swiglu(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    gate, up = norm_linear(residual, weight, eps).chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def add_linear(residual: Residual, x: Tensor, weight: Tensor) -> None:
    if weight.dtype == torch.float32:
        residual.values.add_(_product(x, weight))
    else:
        residual.values.addmm_(x, weight.T)  # which rounds only once


def logits(x: Tensor, rows: Tensor, norm: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(_product((rms(x[rows], eps) * norm).to(x.dtype), weight))
