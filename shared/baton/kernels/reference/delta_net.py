"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), with its convolution and gated norm.

For each head: S <- a S + u k^T with u = beta (v - a S k), and the output is S q.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.interface import DeltaNetSpec, RecurrentMemory
from baton.kernels.reference.convolution import read_slot, segments, sums
from baton.kernels.reference.journal import append, decayed, row_tokens, state_at
from baton.kernels.reference.linear import rms

BLOCK_TOKENS = 64
L2_EPS = 1e-6


def delta_net(x: Tensor, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    heads = spec.value_heads
    qkv, z, b, a = x.split([spec.channels, heads * spec.value_dim, heads, heads], dim=-1)
    beta = b.float().sigmoid()
    log_decay = -spec.decay_rate * F.softplus(a.float() + spec.dt_bias)
    out = x.new_zeros((len(x), heads, spec.value_dim), dtype=torch.float32)
    convolved = sums(qkv, spec.conv, memory.window, memory.ring, batch)

    for tokens, at in row_tokens(batch):
        q, k, v = _heads(convolved[tokens], spec)
        state = state_at(memory, at).mul_(log_decay[tokens, :, None, None].exp())
        update = beta[tokens, :, None] * (v - (state @ k[..., None])[..., 0])
        total = decayed(memory, at) + log_decay[tokens]
        append(memory, at, k[:, :: heads // spec.key_heads], update, total)
        out[tokens] = (state @ q[..., None])[..., 0] + update * (q * k).sum(-1, keepdim=True)
    for own, read, write in segments(batch):
        q, k, v = _heads(convolved[own], spec)
        state = read_slot(memory.state, read)
        out[own], memory.state[write] = scan(q, k, v, log_decay[own], beta[own], state)

    gate = F.silu(z.float()).view_as(out)
    return (rms(out, spec.eps) * spec.norm * gate).flatten(1).to(x.dtype)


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

    Within a block the updates U satisfy one unit lower triangular system,
    (I + beta D * K K^T) U = beta (V - decay K S^T), where D holds the decay between two tokens.
    """
    outputs = []
    blocks = (
        tensor.transpose(0, 1).split(BLOCK_TOKENS, 1) for tensor in (q, k, v, log_decay, beta)
    )
    for q, k, v, log_decay, beta in zip(*blocks, strict=True):
        total = log_decay.cumsum(-1)
        causal = torch.ones(
            total.shape[1], total.shape[1], dtype=torch.bool, device=q.device
        ).tril()
        between = torch.where(causal, total[:, :, None] - total[:, None, :], -torch.inf).exp()
        decay, beta = total.exp()[..., None], beta[..., None]
        updates = torch.linalg.solve_triangular(
            beta * between * (k @ k.mT),
            beta * (v - decay * (k @ state.mT)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(decay * (q @ state.mT) + (between * (q @ k.mT)) @ updates)
        state = decay[:, -1:] * state + (updates * between[:, -1, :, None]).mT @ k
    return torch.cat(outputs, dim=1).transpose(0, 1), state
