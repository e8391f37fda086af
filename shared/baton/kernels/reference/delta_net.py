"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), with its convolution and gated norm.

For each head: S <- S a + u k^T with u = beta (v - S a k), and the output is S q. The decay a is a
number, or in KDA (Kimi Team, 2025) a diagonal matrix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.recurrent import FORGOTTEN, DeltaInputs, DeltaNetSpec, RecurrentMemory
from baton.kernels.reference.convolution import read_slot, segments, sums
from baton.kernels.reference.journal import append, decayed, row_tokens, state_at
from baton.kernels.reference.linear import rms

BLOCK_TOKENS = 64
KDA_BLOCK_TOKENS = 16  # it takes a decay for each pair of a block's tokens and each channel
L2_EPS = 1e-6


def delta_net(x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    heads, (qkv, z, b, a) = spec.value_heads, x
    beta = b.float().sigmoid()
    time_step = F.softplus(a.float() + spec.dt_bias).unflatten(1, (heads, -1))
    log_decay = (-spec.decay_rate[:, None] * time_step).clamp_(min=FORGOTTEN)
    out = z.new_zeros((len(z), heads, spec.value_dim), dtype=torch.float32)
    convolved = sums(qkv, spec.conv, memory.window, memory.ring, batch)

    for tokens, at in row_tokens(batch):
        q, k, v = _heads(convolved[tokens], spec)
        state = state_at(memory, at).mul_(log_decay[tokens, :, None].exp())
        update = beta[tokens, :, None] * (v - (state @ k[..., None])[..., 0])
        total = decayed(memory, at) + log_decay[tokens].squeeze(2)
        append(memory, at, k[:, :: heads // spec.key_heads], update, total)
        out[tokens] = (state @ q[..., None])[..., 0] + update * (q * k).sum(-1, keepdim=True)
    for own, read, write in segments(batch):
        q, k, v = _heads(convolved[own], spec)
        state = read_slot(memory.state, read)
        out[own], memory.state[write] = scan(q, k, v, log_decay[own], beta[own], state)

    gate = (F.sigmoid if spec.kda else F.silu)(z.float()).view_as(out)
    return (rms(out, spec.eps) * spec.norm * gate).flatten(1).to(z.dtype)


def _heads(convolved: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [tokens, value_heads, dim], from the convolution's sums."""
    mixed = F.silu(convolved)
    qk = mixed[:, : 2 * spec.key_heads * spec.key_dim].unflatten(1, (-1, spec.key_dim))
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(spec.value_heads // spec.key_heads, dim=1).chunk(2, dim=1)
    v = mixed[:, 2 * spec.key_heads * spec.key_dim :].unflatten(1, (-1, spec.value_dim))
    return q * spec.key_dim**-0.5, k, v


def scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule over [tokens, heads, ...], a block at a time: the outputs and the final state.

    `log_decay` ends in a dimension of 1, or of the keys' channels. Within a block the updates U
    satisfy one unit lower triangular system, (I + beta K K^T) U = beta (V - K S^T), where each
    product is taken with the decay between its two factors.
    """
    outputs, size = [], BLOCK_TOKENS if log_decay.shape[2] == 1 else KDA_BLOCK_TOKENS
    blocks = (tensor.transpose(0, 1).split(size, 1) for tensor in (q, k, v, log_decay, beta))
    for q, k, v, log_decay, beta in zip(*blocks, strict=True):
        total = log_decay.cumsum(1)
        between = (total[:, :, None] - total[:, None, :]).clamp_(max=0).exp_()
        decay, beta = total.exp(), beta[..., None]
        updates = torch.linalg.solve_triangular(
            beta * _overlaps(k, k, between),
            beta * (v - (decay * k) @ state.mT),
            upper=False,
            unitriangular=True,
        )
        outputs.append((decay * q) @ state.mT + _overlaps(q, k, between) @ updates)
        state = decay[:, -1:] * state + updates.mT @ (between[:, -1] * k)
    return torch.cat(outputs, dim=1).transpose(0, 1), state


def _overlaps(later: Tensor, keys: Tensor, between: Tensor) -> Tensor:
    """Of each token with the keys up to its own."""
    if between.shape[3] == 1:
        return (between[..., 0] * (later @ keys.mT)).tril_()
    return ((between * keys[:, None]) @ later[..., None])[..., 0].tril_()
