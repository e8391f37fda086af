"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), with its convolution and gated norm.

For each head: S <- a S + u k^T with u = beta (v - a S k), and the output is S q.

A decode row leaves its slot alone, and appends k, u and the running sum G of log a to its journal:

    S_t = exp(G_t) S_0 + sum_j exp(G_t - G_j) u_j k_j^T
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.interface import DeltaNetMemory, DeltaNetSpec
from baton.kernels.reference.convolution import convolve_chunks, read_slot, segments
from baton.kernels.reference.linear import rms

BLOCK_TOKENS = 64
L2_EPS = 1e-6


def delta_net(x: Tensor, spec: DeltaNetSpec, memory: DeltaNetMemory, batch: Batch) -> Tensor:
    heads = spec.value_heads
    qkv, z, b, a = x.split([spec.channels, heads * spec.value_dim, heads, heads], dim=-1)
    beta = b.float().sigmoid()
    log_decay = -spec.decay_rate * F.softplus(a.float() + spec.dt_bias)
    out = x.new_zeros((len(x), heads, spec.value_dim), dtype=torch.float32)
    convolved = convolve_chunks(qkv, spec.conv, memory.window, batch)

    if rows := int(batch.row_count):
        out[:rows] = _decode(qkv[:rows], log_decay[:rows], beta[:rows], spec, memory, batch)
    for at, read, write in segments(batch):
        q, k, v = _heads(convolved[at], spec)
        state = read_slot(memory.state, read)
        out[at], memory.state[write] = scan(q, k, v, log_decay[at], beta[at], state)

    gate = F.silu(z.float()).view_as(out)
    return (rms(out, spec.eps) * spec.norm * gate).flatten(1).to(x.dtype)


def settle_delta_net(memory: DeltaNetMemory, journals: Tensor) -> None:
    seats, slots, steps = journals.unbind(1)
    for layer in range(memory.state.shape[1]):
        own = DeltaNetMemory(*(pool[:, layer] for pool in memory))
        own.state[slots] = _state(own, seats, slots, steps)[0]
        own.window[slots] = _window(own, seats, slots, steps)


def _decode(
    x: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    spec: DeltaNetSpec,
    memory: DeltaNetMemory,
    batch: Batch,
) -> Tensor:
    seats, slots, steps = (
        each[: len(x)] for each in (batch.row_seat, batch.row_slot, batch.row_journaled)
    )
    history = torch.cat([_window(memory, seats, slots, steps), x[:, None]], dim=1)
    q, k, v = _heads((history * spec.conv).sum(1), spec)
    state, decayed = _state(memory, seats, slots, steps)
    state *= log_decay[..., None, None].exp()
    update = beta[..., None] * (v - (state @ k[..., None])[..., 0])
    memory.inputs[seats, steps % memory.inputs.shape[1]] = x
    memory.keys[seats, :, steps] = k[:, :: spec.value_heads // spec.key_heads]
    memory.updates[seats, :, steps] = update
    memory.decays[seats, :, steps] = decayed + log_decay
    return (state @ q[..., None])[..., 0] + update * (q * k).sum(-1, keepdim=True)


def _state(
    memory: DeltaNetMemory, seats: Tensor, slots: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """S and G of each row, after the first `steps` entries of its journal."""
    entry = torch.arange(memory.decays.shape[-1], device=steps.device)
    # Later entries may hold anything, NaN too, so they are selected away and not multiplied by 0.
    kept, decays = (entry < steps[:, None])[:, None], memory.decays[seats]
    total = torch.where((entry == steps[:, None] - 1)[:, None], decays, 0).sum(-1)
    faded = memory.updates[seats] * (total[..., None] - decays).exp()[..., None]
    keys = memory.keys[seats].repeat_interleave(decays.shape[1] // memory.keys.shape[1], dim=1)
    change = torch.where(kept[..., None], faded, 0).mT @ torch.where(kept[..., None], keys, 0)
    return change.addcmul_(memory.state[slots], total[..., None, None].exp()), total


def _window(memory: DeltaNetMemory, seats: Tensor, slots: Tensor, steps: Tensor) -> Tensor:
    """Each row's last inputs: from the journal's ring, and before its first step from the slot."""
    width = memory.window.shape[1]
    step = steps[:, None] + torch.arange(-width, 0, device=steps.device)
    newer = memory.inputs[seats[:, None], step % memory.inputs.shape[1]]
    older = memory.window[slots[:, None], step.clamp(max=-1)]
    return torch.where(step[..., None] >= 0, newer, older)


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
