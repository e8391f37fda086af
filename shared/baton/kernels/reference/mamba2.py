"""Mamba-2 (Dao and Gu, 2024), with its convolution and gated norm.

For each head: S <- exp(-rate dt) S + dt u b^T, and the output is S c + skip u.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.recurrent import Mamba2Spec, RecurrentMemory
from baton.kernels.reference.convolution import convolve, read_slot, segments
from baton.kernels.reference.journal import append, decayed, row_tokens, state_at
from baton.kernels.reference.linear import rms

BLOCK_TOKENS = 64


def mamba2(x: Tensor, spec: Mamba2Spec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    _, inputs, dt = x.split([spec.inner, spec.channels, spec.heads], dim=-1)
    # Rounded on the way as in `transformers`: that can move a row by 2%.
    mixed = convolve(inputs, spec.conv, spec.conv_bias, memory.window, memory.ring, batch).float()
    u = mixed[:, : spec.inner].unflatten(1, (spec.heads, -1))
    b, c = mixed[:, spec.inner :].unflatten(1, (2, spec.groups, -1)).unbind(1)
    dt = F.softplus(dt.float() + spec.dt_bias).clamp(*spec.dt_limit)
    update, log_decay, out = u * dt[..., None], -spec.decay_rate * dt, u * spec.skip[:, None]

    for tokens, at in row_tokens(batch):
        append(memory, at, b[tokens], update[tokens], decayed(memory, at) + log_decay[tokens])
        state = state_at(memory, at._replace(steps=at.steps + 1))
        query = c[tokens].repeat_interleave(spec.heads // spec.groups, 1)
        out[tokens] += (state @ query[..., None])[..., 0]
    for own, read, write in segments(batch):
        state = read_slot(memory.state, read)
        found, memory.state[write] = scan(update[own], b[own], c[own], log_decay[own], state)
        out[own] += found
    return out.flatten(1)


def gated_norm(y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
    gated = (y * F.silu(z.float())).unflatten(1, (spec.groups, -1))
    return (rms(gated, spec.eps).flatten(1) * spec.norm).to(z.dtype)


def scan(
    update: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule over [tokens, heads or groups, ...], a block at a time: S c, and the final state."""
    outputs, sharing = [], len(state) // b.shape[1]
    blocks = (each.transpose(0, 1).split(BLOCK_TOKENS, 1) for each in (update, b, c, log_decay))
    for update, b, c, log_decay in zip(*blocks, strict=True):
        b, c = b.repeat_interleave(sharing, 0), c.repeat_interleave(sharing, 0)
        total = log_decay.cumsum(-1)
        between = (total[:, :, None] - total[:, None, :]).clamp(max=0).exp().tril()
        decay = total.exp()[..., None]
        outputs.append(decay * (c @ state.mT) + (between * (c @ b.mT)) @ update)
        state = decay[:, -1:] * state + (update * between[:, -1, :, None]).mT @ b
    return torch.cat(outputs, dim=1).transpose(0, 1), state
