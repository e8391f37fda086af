"""A mixture of experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Normed
from baton.kernels.mlp import ExpertsSpec
from baton.kernels.reference.linear import activate, normalize, product

_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda scores: scores.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda scores: F.softplus(scores).sqrt(),
}


def add_experts(out: Normed, x: Normed, spec: ExpertsSpec, scale: float) -> None:
    normed = normalize(x)
    out.values.add_(_mix(normed, expert_shares(normed, spec), spec), alpha=scale)


def mix_experts(x: Normed, inputs: Tensor, spec: ExpertsSpec) -> Tensor:
    return _mix(inputs, expert_shares(normalize(x), spec), spec).to(inputs.dtype)


def _mix(inputs: Tensor, shares: Tensor, spec: ExpertsSpec) -> Tensor:
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for stack in spec.stacks:
        own = shares[:, stack.first : stack.end]
        for expert in own.any(0).nonzero()[:, 0].tolist():
            rows = own[:, expert].nonzero()[:, 0]
            inner = activate(product(inputs[rows], stack.up[expert]), spec.activation, spec.limit)
            total[rows] += product(inner, stack.down[expert]) * own[rows, expert, None]
    return total


def expert_shares(normed: Tensor, spec: ExpertsSpec) -> Tensor:
    """[rows, experts]: the weight of each expert's result, which is 0 where it is not chosen."""
    routing = spec.routing
    dtype = torch.float32 if routing.float32 else normed.dtype
    scores = F.linear(normed.to(dtype), spec.router.sum(0, dtype=dtype)).float()
    routed = scores[:, : spec.routed]
    weights = _SCORINGS[routing.scoring](routed)
    merit = weights if spec.bias is None else weights + spec.bias
    if routing.top_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        worst = grouped.topk(2).values.sum(-1).argsort(descending=True)[:, routing.top_groups :]
        grouped = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
        merit = grouped.flatten(1)
    chosen = merit.topk(spec.per_token).indices if spec.chosen is None else spec.chosen.long()
    best = weights.gather(1, chosen)
    if routing.renormalize:
        best /= best.sum(-1, keepdim=True) + 1e-20
    shares = scores.new_zeros((len(scores), spec.total))
    shares.scatter_add_(1, chosen, best * routing.scale)
    shares[:, spec.routed :] = scores[:, spec.routed, None].sigmoid() if spec.gated else 1
    return shares
