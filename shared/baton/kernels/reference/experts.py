"""A mixture of SwiGLU experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import ExpertsSpec, Normed
from baton.kernels.reference.linear import normalize, product, swiglu


def add_experts(out: Normed, x: Normed, spec: ExpertsSpec, scale: float) -> None:
    normed = normalize(x)
    shares = _shares(F.linear(normed, spec.router).float(), spec)
    total = torch.zeros_like(normed, dtype=torch.float32)
    for stack in spec.stacks:
        own = shares[:, stack.first : stack.end]
        for expert in own.any(0).nonzero()[:, 0].tolist():
            rows = own[:, expert].nonzero()[:, 0]
            inner = swiglu(product(normed[rows], stack.gate_up[expert]))
            total[rows] += product(inner, stack.down[expert]) * own[rows, expert, None]
    out.values.add_(total, alpha=scale)


def _shares(scores: Tensor, spec: ExpertsSpec) -> Tensor:
    """[rows, experts]: the weight of each expert's result, which is 0 where it is not chosen."""
    best, chosen = scores[:, : spec.routed].softmax(-1).topk(spec.per_token)
    shares = scores.new_zeros((len(scores), spec.total))
    shares.scatter_(1, chosen, best / best.sum(-1, keepdim=True) if spec.renormalize else best)
    shares[:, spec.routed :] = scores[:, spec.routed, None].sigmoid() if spec.gated else 1
    return shares
