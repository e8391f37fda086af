"""A mixture of SwiGLU experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import ExpertsSpec, Residual
from baton.kernels.reference.linear import rms


def add_experts(residual: Residual, x: Tensor, spec: ExpertsSpec) -> None:
    x = rms(x, spec.eps).to(spec.router.dtype)
    scores = F.linear(x, spec.router).float()
    best, chosen = scores[:, : spec.routed].topk(spec.per_token)
    shares = scores.new_ones((len(x), len(spec.down)))
    shares[:, : spec.routed] = 0
    shares.scatter_(1, chosen, best.softmax(-1))
    if spec.gated:
        shares[:, spec.routed :] = scores[:, spec.routed, None].sigmoid()

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in shares.any(0).nonzero()[:, 0].tolist():
        rows = shares[:, expert].nonzero()[:, 0]
        gate, up = F.linear(x[rows], spec.gate_up[expert]).chunk(2, dim=-1)
        total[rows] += F.linear(F.silu(gate) * up, spec.down[expert]) * shares[rows, expert, None]
    residual.values += total
