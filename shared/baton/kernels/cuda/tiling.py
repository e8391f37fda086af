"""How a product is cut into tiles. `benchmarks/tune.py` times the alternatives."""

from functools import cache
from typing import NamedTuple

import triton

from baton.kernels.cuda.launch import chip
from baton.kernels.matrix import PACKED_RUN

FEW_ROWS = 64  # up to here, a product also does the norm before it and begins the one after it
MAX_SPLITS = 8
PARTIALS = 1 << 23  # room for the results of a split product's programs


class Tiling(NamedTuple):
    rows: int
    outputs: int  # rows of the weights: with a gate, two for each column of the result
    depth: int
    stages: int
    warps: int = 4
    prefetch: int = 0  # bytes of each weight row to start reading before the input is ready
    splits: int = 1  # of the inner dimension, where there are too few tiles to fill the device
    early: bool = False  # the next kernel starts, and prefetches, as soon as this one has begun


class Problem(NamedTuple):
    rows: int
    outputs: int  # rows of the weights
    depth: int
    bits: int  # of the weights, or 0 if they are plain
    gated: bool = False
    adds: bool = False
    fp8_rows: bool = False


def tile_rows(rows: int) -> int:
    return max(int(triton.next_power_of_2(rows)), 16)


def most_splits(problem: Problem, tiling: Tiling) -> int:
    """Each has some depth, and a tile of partial results. One more tile may be a plain tail."""
    down = int(triton.cdiv(problem.rows, tiling.rows))
    results = down * tiling.rows * (problem.outputs + 2 * tiling.outputs)
    most = min(problem.depth // max(tiling.depth, 256), PARTIALS // results, MAX_SPLITS)
    return max(most, 1) if down <= 16 else 1


@cache
def product_tiling(problem: Problem) -> Tiling:
    """As measured on an H100. Above all, a product's programs should all be running at once."""
    if not problem.bits:
        tiling = _plain(problem)
    elif problem.fp8_rows:
        tiling = _in_fp8(problem)
    else:
        tiling = _widening(problem)
    if problem.rows > 256:
        return tiling
    if not problem.adds:
        splits = round(chip().processors / _programs(problem, tiling))
        if problem.bits and problem.rows <= FEW_ROWS and splits > 2:  # as DeepSeek-V4's latents
            tiling = tiling._replace(depth=PACKED_RUN, stages=4 if tiling.rows < 64 else 3)
            return tiling._replace(splits=min(splits, most_splits(problem, tiling)))
        return tiling
    # For so many warps to a processor.
    warps = 4.8 if not problem.bits else 7.2
    splits = round(warps * chip().processors / (tiling.warps * _programs(problem, tiling)))
    return tiling._replace(splits=max(min(splits, most_splits(problem, tiling)), 1))


def _plain(problem: Problem) -> Tiling:
    height = tile_rows(min(problem.rows, FEW_ROWS))
    if problem.adds:
        return Tiling(height, 64, 128, 4 if height <= 32 else 3, 4, 512)
    small = problem.depth <= 1024 and problem.outputs <= 64 * chip().processors
    if small and height <= 16 and chip().hopper:
        return Tiling(height, 64, 256, 3, 4, 512, early=not problem.gated)
    if problem.gated and (height > 16 or not chip().hopper):
        return Tiling(height, 128, 64, 4, 4, 256)
    return Tiling(height, 128 if problem.gated else 64, 128, 3, 4, 256)


def _in_fp8(problem: Problem) -> Tiling:
    if problem.rows > 256 or (problem.rows > 128 and not problem.adds):
        tiling = Tiling(128, 128, PACKED_RUN, 3, 8, 256)
        alone = chip().hopper and _programs(problem, tiling) <= chip().processors
        return tiling._replace(stages=5) if alone else tiling
    if problem.adds:
        return Tiling(64, 64, _packed_depth(problem.depth), 3, 4, 128)
    return Tiling(*((128, 64, PACKED_RUN, 3) if problem.gated else (64, 64, PACKED_RUN, 4)), 4, 256)


def _widening(problem: Problem) -> Tiling:
    height, small = tile_rows(min(problem.rows, 128)), problem.bits == 4
    if height == 128 and chip().hopper:
        broad = Tiling(height, 128, PACKED_RUN, 4, 8, 256)
        fits = _programs(problem, broad) <= chip().processors
        return broad if fits else broad._replace(outputs=256, stages=3)
    if height >= 64:
        return Tiling(height, 64, PACKED_RUN, 3 if height == 64 else 2, 4, 256)
    depth = _packed_depth(problem.depth, threes=chip().hopper)
    if small and problem.adds and problem.depth <= 4096:
        return Tiling(height, 128, depth, 3, 8, 256)
    # Eight rows take the older tensor core instructions, which hide the widening better.
    height = 8 if small and problem.rows <= 8 else height
    tiling = Tiling(height, 64, depth, 3, 4, 256, early=not (problem.adds or problem.gated))
    sharing = max(triton.cdiv(_programs(problem, tiling), chip().processors), 1 + problem.adds)
    stage = depth * (8 * problem.bits + 2 * height)  # bytes
    stages = (220 if chip().hopper else 96) * 1024 // (sharing * stage)
    if stages < 3:
        return tiling._replace(depth=PACKED_RUN, stages=4)
    splits = 2 if height == 8 and sharing <= 2 and tiling.early else 1
    splits = min(splits, most_splits(problem, tiling))
    return tiling._replace(stages=min(stages, 3 + small), splits=splits)


@cache
def experts_tiling(problem: Problem, pairs_each: float) -> Tiling:
    """`pairs_each` is how many rows an expert has on average. The second product `adds`."""
    stages = 4 if chip().hopper else 3
    if problem.bits and problem.rows <= 4:
        if not problem.adds:
            depth = _packed_depth(problem.depth, threes=True)
            return Tiling(8, 32, depth, 4 if depth <= 256 else 3, 2, 256, early=True)
        return Tiling(8, 64, PACKED_RUN, 4, prefetch=256 if problem.depth > 512 else 0)
    if problem.bits == 4 and pairs_each <= 3:  # widening is the limit, so no tile may be idle
        return Tiling(8, 64, _packed_depth(problem.depth), 2, 2)
    if problem.rows <= 256:
        depth = _packed_depth(problem.depth) if problem.bits and not problem.adds else 128
        return Tiling(16, 64, depth, 3 if depth > 128 else stages)
    if problem.bits and pairs_each <= 64:
        return Tiling(64, 128, PACKED_RUN, stages)
    return Tiling(128, 128, PACKED_RUN if problem.bits else 64, 3, 8)


@cache
def vector_tiling(problem: Problem) -> Tiling:
    """Few idle threads and few turns, and so few registers that the next kernel finds room."""
    pieces = triton.cdiv(problem.depth * (problem.bits or 16), 128)

    def cost(warps: int) -> float:
        turns = triton.cdiv(pieces, 32 * warps)
        return turns * warps * (1 + turns * (0.15 if problem.gated or problem.adds else 0.08))

    if problem.bits == 4 and problem.gated and pieces == 128:  # fewer sums between threads
        return Tiling(1, 8, 0, 1, 2)
    warps = min((1, 2, 4) if pieces <= 640 else (8,), key=cost)
    turns = triton.cdiv(pieces, 32 * warps)
    at_once = problem.adds and problem.outputs <= 16 * chip().processors  # two to a processor
    if problem.bits == 8:  # with more rows, rounding the inputs to float16 counts for less
        if at_once and problem.rows == 1 and 256 <= pieces <= 512:
            return Tiling(1, 8 if pieces == 256 else 16, 0, 1, 8)
        if turns == 1 and problem.gated:
            return Tiling(1, 16, 0, 1, warps)
        if (turns == 2 and problem.adds) or (turns == 3 and at_once):
            return Tiling(1, 8, 0, 1, warps)
    if turns == 1:
        return Tiling(1, 8, 0, 1, warps)
    return Tiling(1, 4 if turns <= 5 else 2 if turns <= 14 else 1, 0, 1, warps)


def _packed_depth(depth: int, threes: bool = False) -> int:
    """With one run to a turn of the loop, ptxas lets no product overlap the next.

    `threes` is for tiles so small that three runs fit, as a depth of 2,688 needs.
    """
    runs = int(triton.cdiv(depth, PACKED_RUN))
    return PACKED_RUN * (3 if threes and runs % 6 == 3 else 2 - runs % 2)


def _programs(problem: Problem, tiling: Tiling) -> int:
    down = triton.cdiv(problem.rows, tiling.rows)
    return int(down * triton.cdiv(problem.outputs, tiling.outputs))
