"""Attention over a window and compressed entries, and the compressors that make those."""

import torch
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.latent import Chosen
from baton.kernels.matrix import FP8, FP8_MAX, to_fp8
from baton.kernels.reference.convolution import read_slot, segments
from baton.kernels.reference.latent import AT_ONCE
from baton.kernels.reference.linear import rms
from baton.kernels.windowed import (
    LEAST_PEAK,
    Compressor,
    Entries,
    History,
    WindowMemory,
    WindowSpec,
    origins,
)


def store_window(
    x: Tensor, asking: Tensor | None, spec: WindowSpec, memory: WindowMemory, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    keys, inputs = x.tensor_split([len(spec.norm)], dim=1)
    angles = spec.rotation[batch.position]
    keys = _turn(rms(keys, spec.eps) * spec.norm, angles).to(x.dtype)
    if spec.fp8:
        keys = as_in_fp8(keys, angles.shape[1])
    _, seats, began, _, _ = origins(batch).unbind(1)
    rows = seats.nonzero()[:, 0]
    at = seats[rows], (batch.position - began)[rows]
    memory.window.journal[at], memory.began[at[0], 0] = keys[rows], began[rows]
    if memory.tail:
        memory.tail.journal[at] = inputs[rows]
        _compress(inputs, spec, memory, batch)
    if asking is not None:
        asking = _turn(asking, angles[:, None]).to(x.dtype)
    return keys, asking


def attend_window(
    q: Tensor,
    keys: Tensor,
    spec: WindowSpec,
    memory: WindowMemory,
    batch: Batch,
    chosen: Chosen | None,
) -> Tensor:
    out, size, dim = torch.empty_like(q), memory.window.ring.shape[1], q.shape[2]
    most = int(batch.position.max()) // spec.ratio + 1 if spec.ratio else 0
    most = size + (chosen.entries.shape[1] if chosen else most)
    for tokens in torch.arange(len(q), device=q.device).split(max(AT_ONCE // (most * dim), 1)):
        at = batch.position[tokens, None]
        positions = at - torch.arange(size, device=q.device)
        values = _recall(memory.window, keys, tokens, positions, batch).float()
        seen = positions >= spec.first_position
        if memory.entries:
            entries, visible = _visible(memory.entries, tokens, spec.ratio, batch, chosen)
            values, seen = torch.cat([values, entries], 1), torch.cat([seen, visible], 1)
        values.masked_fill_(~seen[..., None], 0)
        angles = spec.rotation[at]
        scores = _turn(rms(q[tokens], spec.eps), angles) @ values.mT * dim**-0.5
        sinks = spec.sinks[:, None].expand(len(tokens), -1, 1)
        shares = torch.cat([scores.masked_fill_(~seen[:, None], -torch.inf), sinks], 2).softmax(2)
        out[tokens] = _turn(shares[..., :-1] @ values, angles, -1).to(q.dtype)
    return out


def keep_history(x: Tensor, ring: Tensor, batch: Batch) -> None:
    size = ring.shape[1]
    for own, read, write in segments(batch):
        last = slice(max(own.start, own.stop - size), own.stop)
        ring[write] = read_slot(ring, read).index_put((batch.position[last] % size,), x[last])


def settle_history(history: History, began: Tensor, journals: Tensor) -> None:
    size = history.ring.shape[2]
    for seat, slot, count in journals.tolist():
        steps = torch.arange(max(count, 0), device=began.device)[-size:]
        history.ring[slot][:, (began[seat, 0] + steps) % size] = history.journal[seat][:, steps]


def as_in_fp8(x: Tensor, turned: int) -> Tensor:
    """What FP8 entries would keep of these."""
    return _widened(_rounded(x, turned)).to(x.dtype)


def _turn(x: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    """In float32."""
    x, (cos, sin) = x.to(torch.float32, copy=True), angles.chunk(2, dim=-1)
    a, b = x[..., -angles.shape[-1] :].unflatten(-1, (-1, 2)).unbind(-1)
    a[:], b[:] = a * cos - b * sin * direction, b * cos + a * sin * direction
    return x


def _recall(history: History, x: Tensor, tokens: Tensor, positions: Tensor, batch: Batch) -> Tensor:
    """Each token's sequence at its row of positions. `x` is the step's. Below 0 it is anything."""
    slots, seats, began, starts, _ = origins(batch)[tokens, :, None].unbind(1)
    index = tokens[:, None] + positions - batch.position[tokens, None]
    step = (positions - began).clamp(0, history.journal.shape[1] - 1)
    settled = history.ring[slots, positions % history.ring.shape[1]]
    earlier = torch.where((positions < began)[..., None], settled, history.journal[seats, step])
    return torch.where((index < starts)[..., None], earlier, x[index.clamp(min=0)])


def _compress(inputs: Tensor, spec: WindowSpec, memory: WindowMemory, batch: Batch) -> None:
    """The last token of a group writes its entries. If that is a rejected draft, none sees them."""
    assert memory.tail and memory.entries and spec.compressor
    tokens = ((batch.position + 1) % spec.ratio == 0).nonzero()[:, 0]
    size, ends = memory.tail.ring.shape[1], batch.position[tokens] + 1
    positions = ends[:, None] + torch.arange(-size, 0, device=ends.device)
    groups = _recall(memory.tail, inputs, tokens, positions, batch).float()
    own, others = groups.tensor_split([2 * spec.compressor.bias.shape[1]], dim=2)
    place, page = batch.entry[tokens] // spec.ratio, memory.entries.values.shape[1]

    def pooled(x: Tensor, compressor: Compressor) -> Tensor:
        entries = rms(_pool(x, compressor, positions < 0), spec.eps) * compressor.norm
        return _turn(entries, spec.rotation[ends - spec.ratio]).to(inputs.dtype)

    new = pooled(own, spec.compressor)
    parts = _rounded(new, spec.rotation.shape[1]) if spec.fp8 else Entries(new)
    for pool, part in zip(memory.entries, parts, strict=True):
        if pool is not None:
            pool[place // page, place % page] = part  # type: ignore[assignment]
    if spec.index_compressor and (keys := memory.index_keys) is not None:
        new = pooled(others, spec.index_compressor)
        keys[place // page, place % page] = to_fp8(new) if keys.dtype == FP8 else new


def _pool(x: Tensor, compressor: Compressor, absent: Tensor) -> Tensor:
    values, gates = x.chunk(2, dim=2)
    gates = gates + compressor.bias.repeat(compressor.groups, 1)
    if compressor.groups > 1:
        ratio, dim = len(compressor.bias), len(compressor.norm)
        values, gates = (
            torch.cat([each[:, :ratio, :dim], each[:, ratio:, dim:]], 1) for each in (values, gates)
        )
    shares = gates.masked_fill(absent[..., None], -torch.inf).softmax(1)
    return (values.masked_fill(absent[..., None], 0) * shares).sum(1)


def _visible(
    entries: Entries, tokens: Tensor, ratio: int, batch: Batch, chosen: Chosen | None
) -> tuple[Tensor, Tensor]:
    """Each token's entries in float32, and which of them are real."""
    counts = chosen.counts[tokens] if chosen else (batch.position[tokens] + 1) // ratio
    nth, size = torch.arange(int(counts.max()), device=tokens.device), entries.values.shape[1]
    seen = nth < counts[:, None]
    if chosen:
        places = chosen.entries[tokens, : len(nth)] * seen
    else:
        pages = batch.pages[(origins(batch)[tokens, 4:] + nth // size) * seen]
        places = (pages * size + nth % size) * seen
    found = (pool if pool is None else pool[places // size, places % size] for pool in entries)
    return _widened(Entries._make(found)), seen


def _rounded(x: Tensor, block: int) -> Entries:
    """Each block's scale is the least power of two with which it fits in FP8."""
    blocks = x.float().unflatten(-1, (-1, block))
    least = blocks.abs().amax(-1).clamp(min=LEAST_PEAK) * (1 / FP8_MAX)
    exponents = ((least.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    values = to_fp8(blocks / _scales(exponents)).flatten(-2)
    return Entries(values[..., :-block], exponents, x[..., -block:])


def _scales(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)[..., None]


def _widened(entries: Entries) -> Tensor:
    values, exponents, turned = entries
    if exponents is None or turned is None:
        return values.float()
    blocks = values.float().unflatten(-1, (-1, turned.shape[-1])) * _scales(exponents[..., :-1])
    return torch.cat([blocks.flatten(-2), turned.float()], dim=-1)
