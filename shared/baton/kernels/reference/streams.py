"""Mixing the residual streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Normed
from baton.kernels.reference.linear import rms
from baton.kernels.streams import Mixer, Streams


def mix_streams(streams: Streams, mixer: Mixer, out: Normed) -> Streams:
    values, gates, result = streams
    if gates is not None and result is not None:
        values = (gates.mT @ torch.cat([result[:, None], values], 1).float()).to(values.dtype)
    count, weights = values.shape[1], mixer.weights.sum(0, dtype=torch.float32)
    scores = F.linear(rms(values.flatten(1), mixer.norm_eps), weights) * mixer.scale + mixer.base
    reading = scores[:, :count].sigmoid() + mixer.eps
    out.values.copy_((reading[..., None] * values).sum(1))
    if scores.shape[1] == count:
        return Streams(values)
    gates = scores[:, count:].unflatten(1, (-1, count))
    gates = torch.cat([2 * gates[:, :1].sigmoid(), _sinkhorn(gates[:, 1:], mixer)], 1)
    return Streams(values, gates, torch.zeros_like(out.values))


def _sinkhorn(scores: Tensor, mixer: Mixer) -> Tensor:
    """The softmax is the first round's division of the rows."""
    gates = scores.softmax(2) + mixer.eps
    for axis in [1] + [2, 1] * (mixer.rounds - 1):
        gates /= gates.sum(axis, keepdim=True).add_(mixer.eps)
    return gates
