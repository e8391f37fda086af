"""Lays a layer's experts out for the kernels."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import ExpertsSpec
from baton.models.layers import Experts, SwiGLU


def stack_experts(
    router: Tensor,
    routed: int,
    per_token: int,
    inner: int,
    read: Callable[[int], tuple[Tensor, Tensor]],
    shared: SwiGLU,
) -> Experts:
    """`read` gives one expert's two matrices, so that loading needs little beyond the result.

    A SwiGLU is a sum over its inner dimension, so `shared` is cut into experts of the usual size.
    A row of `router` after those of the routed experts is the gate of the shared one.
    """
    hidden, wide = shared.down.shape
    pieces, missing = -(-wide // inner), -wide % inner
    gate_up = router.new_empty((routed + pieces, 2 * inner, hidden))
    down = router.new_empty((routed + pieces, hidden, inner))
    for expert in range(routed):
        gate_up[expert], down[expert] = read(expert)
    halves = F.pad(shared.gate_up.view(2, wide, hidden), (0, 0, 0, missing))
    gate_up[routed:] = halves.view(2, pieces, inner, hidden).transpose(0, 1).flatten(1, 2)
    down[routed:] = F.pad(shared.down, (0, missing)).view(hidden, pieces, inner).transpose(0, 1)
    aligned = F.pad(router, (0, 0, 0, -len(router) % 8))  # or cuBLAS takes a slow kernel
    gated = len(router) > routed
    return Experts(ExpertsSpec(routed, per_token, gated, aligned, gate_up, down, shared.eps))
