"""CUDA graphs, and the sizes that they are captured at."""

from collections.abc import Callable, Hashable

import torch

from baton.engine.packer import shape_for
from baton.engine.sizing import Sizes
from baton.kernels.batch import Shape
from baton.scheduler.step import MAX_SEGMENTS

# A larger step keeps the GPU busy for longer than the host takes to launch it.
MAX_GRAPH_TOKENS = 2304
MAX_GRAPH_CHUNKS = 4
FEW_ROWS = 32
ROW_TOKENS = 2, 3, 4, 6, 8, 12  # on average, that graphs with drafts have room for


class Graphs:
    """Replays the work that was captured under a key, and runs any other work as it is."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool: torch.cuda._POOL_HANDLE | None = None
        self.replays = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        """Call this on a side stream, after `work` has run once. It must keep no new tensor."""
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which empties the allocator's cache each time. And thread-local,
        # since NIXL's threads make CUDA calls of their own.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
        self._graphs[key] = graph

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if graph := self._graphs.get(key):
            self.replays += 1
            graph.replay()
        else:
            work()


def row_buckets(seats: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 32, 48, *range(64, seats, 32)]
    return [size for size in sizes if size < seats] + [seats]


def graph_shapes(room: Sizes, rounds: bool) -> list[Shape]:
    """Decode steps, then those with drafts, then steps with chunks, each from the smallest up."""
    seats, width, most = room.seats, room.row_tokens, min(room.step_tokens, MAX_GRAPH_TOKENS)
    drafted = {
        shape_for(min(rows * each, room.decode_tokens), rows, 0, 0, width)
        for rows in row_buckets(seats)
        for each in (*ROW_TOKENS, width)
        if 1 < each <= width
    }
    # From 256 to 1,024 rows, cuBLAS is often slower at an odd multiple of 64 than at 64 rows more.
    sizes = [16, *range(32, 256, 32), *range(256, 1024, 128)]
    sizes += [*range(1024, 1280, 64), *range(1280, most, 128)]
    chunks = min(seats, MAX_GRAPH_CHUNKS)
    mixed = (
        shape_for(tokens, min(rows, tokens, seats), chunks, MAX_SEGMENTS if rounds else 1, width)
        for tokens in [*(size for size in sizes if size < most), most]
        for rows in (0, FEW_ROWS, seats)  # room for rows takes time even when it is not used
    )
    plain = (shape_for(rows, rows, 0, 0) for rows in row_buckets(seats))
    return [*plain, *sorted(drafted), *dict.fromkeys(mixed)]


def fit(exact: Shape, shapes: list[Shape]) -> Shape:
    """The first of `shapes` that holds a step of the shape `exact`, or else that one."""
    for shape in shapes:
        if (
            exact.tokens <= shape.tokens
            and exact.rows <= shape.rows
            and exact.chunks <= shape.chunks
            and exact.width <= shape.width
        ):
            return shape
    return exact
