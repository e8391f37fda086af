"""Sampling without a sort, in a fixed number of launches.

The token wanted has the best noisy score inside the nucleus. So propose the best of all; if the
likelier tokens already weigh top_p it lies outside, and so does everything less likely, and the
next proposal is the best of those likelier ones. Few rows need a second proposal.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import interface
from baton.kernels.batch import SampleBatch
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.top_k import GROUP, kth_logit

NOT_FINITE = tl.constexpr(interface.NOT_FINITE)
BLOCK = tl.constexpr(4096)  # tokens for one program
PARALLEL_ROUNDS = 3  # any further ones are run by one program for each row

# What is known of a row. Token ids are kept as floats too, which is exact below 2**24.
PEAK, FLOOR, TOTAL, PIVOT, CANDIDATE, DONE = (tl.constexpr(index) for index in range(6))
FIELDS = tl.constexpr(8)


def sample(logits: Tensor, batch: SampleBatch, newest: Tensor, out: Tensor) -> None:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK.value)
    sizes = {"VOCAB": vocab, "BLOCKS": triton.next_power_of_2(blocks), "num_warps": 8}
    groups = sizes["BLOCKS"] * BLOCK.value // GROUP.value
    found = logits.new_empty((rows, 3, sizes["BLOCKS"]))  # of each block: best, its id, mass
    known = logits.new_empty((rows, FIELDS.value))
    peaks = logits.new_empty((rows, groups))
    shortlist = torch.empty_like(peaks, dtype=torch.int32)
    result = batch.seat, newest, out

    greedy = {"GREEDY": batch.greedy, **sizes}
    launch(_survey, (blocks, rows), logits, found, peaks, batch.temperature, **greedy)
    arguments = logits, found, known, peaks, shortlist, batch.temperature, batch.top_k
    launch(_prepare, (rows,), *arguments, *result, **greedy)
    if batch.greedy:
        return
    noise = batch.temperature, batch.min_p, batch.key_low, batch.key_high
    for round in range(1, PARALLEL_ROUNDS + 1):
        launch(_propose, (blocks, rows), logits, found, known, *noise, **sizes)
        last = round == PARALLEL_ROUNDS
        launch(
            _judge, (rows,), logits, found, known, *noise, batch.top_p, *result, LAST=last, **sizes
        )


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x, ON_GPU: tl.constexpr):
    if ON_GPU:  # one instruction, where tl.log takes twenty
        asm: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        return 0.6931471805599453 * tl.inline_asm_elementwise(asm, "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log(x)


@triton.jit
def _gumbel(token, key_low, key_high, ON_GPU: tl.constexpr):
    low, high = key_low.to(tl.uint32, bitcast=True), key_high.to(tl.uint32, bitcast=True)
    bits = _mix(_mix(token.to(tl.uint32) ^ low) ^ high)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -_log(tl.where(u < 1e-2, series, -_log(1 - u, ON_GPU)), ON_GPU)


@triton.jit
def _blocks(found, VOCAB: tl.constexpr, BLOCKS: tl.constexpr):
    """Each block's best and mass, and the id of the best of all: the lowest, if several tie."""
    block = tl.arange(0, BLOCKS)
    real = block * BLOCK < VOCAB
    best = tl.load(found + block, real, other=float("-inf"))
    ids = tl.load(found + BLOCKS + block, real, other=VOCAB)
    mass = tl.load(found + 2 * BLOCKS + block, real, other=0.0)
    return best, mass, tl.min(tl.where(best == tl.max(best), ids, VOCAB)).to(tl.int32)


@triton.jit
def _finish(token, row, seat, newest, out):
    tl.store(out + row, token)
    tl.store(newest + tl.load(seat + row), tl.maximum(token, 0))


@triton.jit
def _survey(
    logits, found, peaks, temperature,
    GREEDY: tl.constexpr, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    block, row = tl.program_id(0), tl.program_id(1)
    group = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + row * VOCAB + token, token < VOCAB, other=float("-inf"))
    values = tl.where(values == values, values, float("inf"))
    by_group = tl.max(values, 1)
    peak = tl.max(by_group)
    own = found + row * 3 * BLOCKS + block
    tl.store(own, peak)
    tl.store(own + BLOCKS, tl.min(tl.where(values == peak, token, VOCAB)).to(tl.float32))
    if not GREEDY:
        mass = tl.sum(tl.exp((values - peak) * (1 / tl.load(temperature + row))))
        tl.store(own + 2 * BLOCKS, tl.where(peak > float("-inf"), mass, 0.0))
        tl.store(peaks + row * BLOCKS * (BLOCK // GROUP) + group, by_group)


@triton.jit
def _prepare(
    logits, found, known, peaks, shortlist, temperature, top_k, seat, newest, out,
    GREEDY: tl.constexpr, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = BLOCKS * (BLOCK // GROUP)
    wait(OVERLAP)
    release(OVERLAP)
    row = tl.program_id(0)
    best, mass, token = _blocks(found + row * 3 * BLOCKS, VOCAB, BLOCKS)
    peak, heat = tl.max(best), tl.load(temperature + row)
    finite = tl.abs(peak) < float("inf")
    done = (heat == 0) | ~finite
    if done:
        _finish(tl.where(finite, token, NOT_FINITE), row, seat, newest, out)
    if not GREEDY:
        floor, total = float("-inf"), tl.sum(mass * tl.exp((best - peak) / heat))
        k = tl.load(top_k + row)
        if (k > 0) & ~done:
            scratch = row * GROUPS
            floor, total = kth_logit(
                logits + row * VOCAB,
                peaks + scratch,
                shortlist + scratch,
                k,
                peak,
                heat,
                VOCAB,
                GROUPS,
            )
        own = known + row * FIELDS
        tl.store(own + PEAK, peak)
        tl.store(own + FLOOR, floor)
        tl.store(own + TOTAL, total)
        tl.store(own + PIVOT, float("-inf"))
        tl.store(own + CANDIDATE, 0.0)
        tl.store(own + DONE, done.to(tl.float32))


@triton.jit
def _scan_block(
    logits, known, row, block, pivot, temperature, min_p, key_low, key_high,
    VOCAB: tl.constexpr, ON_GPU: tl.constexpr,
):  # fmt: skip
    """Of a block's tokens above `pivot`: the best score, its id, and their mass."""
    token = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * VOCAB + token, token < VOCAB, other=float("-inf"))
    scaled = (values - tl.load(known + row * FIELDS + PEAK)) * (1 / tl.load(temperature + row))
    above = (values > pivot) & (values >= tl.load(known + row * FIELDS + FLOOR))
    allowed = above & (scaled >= tl.log(tl.load(min_p + row)))
    noise = _gumbel(token, tl.load(key_low + row), tl.load(key_high + row), ON_GPU)
    scores = tl.where(allowed, scaled + noise, float("-inf"))
    best = tl.max(scores)
    chosen = tl.min(tl.where(scores == best, token, VOCAB))
    return best, chosen, tl.sum(tl.where(above, tl.exp(scaled), 0.0))


@triton.jit
def _propose(
    logits, found, known, temperature, min_p, key_low, key_high,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    block, row = tl.program_id(0), tl.program_id(1)
    if tl.load(known + row * FIELDS + DONE) == 0:
        pivot = tl.load(known + row * FIELDS + PIVOT)
        best, chosen, mass = _scan_block(
            logits, known, row, block, pivot, temperature, min_p, key_low, key_high, VOCAB, OVERLAP
        )
        own = found + row * 3 * BLOCKS + block
        tl.store(own, best)
        tl.store(own + BLOCKS, chosen.to(tl.float32))
        tl.store(own + 2 * BLOCKS, mass)


@triton.jit
def _judge(
    logits, found, known, temperature, min_p, key_low, key_high, top_p, seat, newest, out,
    LAST: tl.constexpr, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row = tl.program_id(0)
    own = known + row * FIELDS
    if tl.load(own + DONE) != 0:
        return
    share, pivot = tl.load(top_p + row), tl.load(own + PIVOT)
    nucleus, candidate = share * tl.load(own + TOTAL), tl.load(own + CANDIDATE).to(tl.int32)
    bests, masses, proposal = _blocks(found + row * 3 * BLOCKS, VOCAB, BLOCKS)
    best = tl.max(bests)
    done = (pivot > float("-inf")) & ((tl.sum(masses) < nucleus) | (best == float("-inf")))
    candidate = tl.where(done, candidate, proposal)
    pivot = tl.load(logits + row * VOCAB + candidate)
    done |= share >= 1
    if LAST:
        while ~done:
            best, mass = float("-inf"), 0.0
            for block in range(tl.cdiv(VOCAB, BLOCK)):
                score, chosen, part = _scan_block(
                    logits,
                    known,
                    row,
                    block,
                    pivot,
                    temperature,
                    min_p,
                    key_low,
                    key_high,
                    VOCAB,
                    OVERLAP,
                )
                proposal = tl.where(score > best, chosen, proposal)
                best, mass = tl.maximum(best, score), mass + part
            done = (mass < nucleus) | (best == float("-inf"))
            candidate = tl.where(done, candidate, proposal)
            pivot = tl.load(logits + row * VOCAB + candidate)
    if done:
        _finish(candidate, row, seat, newest, out)
    tl.debug_barrier()
    tl.store(own + PIVOT, pivot)
    tl.store(own + CANDIDATE, candidate.to(tl.float32))
    tl.store(own + DONE, done.to(tl.float32))
