"""Writes a step into the flat buffer that kernels read as a Batch.

What concerns decode rows comes first, in places that suit every shape. So the graphs that draft
and accept need not know the shape of the step between them.
"""

import dataclasses
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.staging import Staging
from baton.kernels.batch import SCAN_BLOCK_TOKENS, TILE_TOKENS, Batch, LongChunk, RowPlan, Shape
from baton.protocol.images import rotary_lag
from baton.scheduler.step import MAX_SEGMENTS, MAX_STOP_TOKENS, Chunk, Decode, Step

# Decode rows' pages are cut into about this many spans, so a step has at most that plus its rows.
SPANS_WANTED = 128
LONG_CHUNK_PAIRS = 1 << 23  # of a query and a key

Fields = dict[str, NDArray[np.int32]]

Places = dict[str, tuple[int, tuple[int, ...], int]]  # offset, room, and the length in use

_PLACED = ("token", "position", "rotary", "entry")  # for decode rows, by `place_rows`
_PER_ROW = ("row_seat", "row_slot", "row_pages", "row_position", "row_journaled")
_PER_SPAN = ("span_row", "span_pages", "span_position", "span_length")
_PER_CHUNK = ("chunk_start", "chunk_length", "chunk_position", "chunk_pages")
_PLAN = tuple(field.name for field in dataclasses.fields(RowPlan))
_DRAFTING = (*_PLACED, "row_start")  # a pass of the draft head has its own, with a token to a row
_COLUMNS = (
    *("plan.length", "plan.carried_from", "plan.behind", "plan.position", "plan.journaled"),
    *("plan.forced", "row_seat", "row_slot"),
)


def shape_for(tokens: int, rows: int, chunks: int, rounds: int, width: int = 1) -> Shape:
    """The shape that holds any step with at most these."""
    spans = rows + SPANS_WANTED if rows else 0
    tiles = tokens // TILE_TOKENS + chunks if chunks else 0
    return Shape(tokens, rows, spans, chunks, tiles, rounds, width if rows else 1)


def measure(step: Step, width: int) -> Shape:
    """If any row has drafts, all have room for `width` tokens."""
    rows, drafts = len(step.decodes), step.drafts
    rounds = max((len(chunk.segments) for chunk in step.chunks), default=0)
    tokens = rows + drafts + step.prefill_tokens
    return shape_for(tokens, rows, len(step.chunks), rounds, width if drafts else 1)


class Packer:
    def __init__(
        self,
        page_tokens: int,
        max_tokens: int,
        seats: int,
        max_pages: int,
        device: torch.device,
        first_spares: tuple[int, int] = (0, 0),
        width: int = 1,
    ) -> None:
        self._first_spares = first_spares  # where the embedding's and the rotary table's begin
        self._page_tokens = page_tokens
        self._rooms = seats, width
        largest = shape_for(max_tokens, seats, seats, MAX_SEGMENTS)._replace(adapted=True)
        _, size = _plan(largest, seats, width)
        self._staging = Staging(size + seats * max_pages, device)
        self.result_tokens = self._staging.on_device[: seats * width]  # whose logits are wanted

    def batch(
        self, shape: Shape, long_chunk: LongChunk | None = None, drafting: bool = False
    ) -> Batch:
        """The device's view of whichever step was packed last, if that was in this shape.

        With `drafting`, that step may have had any shape, and the view is the draft head's.
        """
        buffer = self._staging.on_device
        views = _view(buffer, _plan(shape, *self._rooms)[0])
        plan = RowPlan(*(views.pop(f"plan.{name}") for name in _PLAN))
        own = {name: views.pop(f"draft.{name}") for name in _DRAFTING}
        views |= own if drafting else {}
        return Batch(shape, plan, **views, pages=buffer, long_chunk=long_chunk)

    def pack(self, step: Step, shape: Shape) -> LongChunk | None:
        places, size = _plan(shape, *self._rooms)
        host = self._staging.begin()
        host[:size] = 0
        fields = _view(host, places)
        pages: list[bytes] = []
        used = self._pack_decodes(step.decodes, fields, pages, size) if step.decodes else size
        decoded = int(fields["row_start"][-1])
        host[:decoded] = np.arange(decoded)
        if shape.chunks:
            self._pack_chunks(step, fields, pages, used)
            lasts = fields["chunk_start"] + fields["chunk_length"] - 1
            host[decoded:][: len(step.chunks)] = lasts[: len(step.chunks)]
            _pack_images(step, fields, *self._first_spares)
        if shape.adapted:
            _pack_adapters(step, fields)
        joined = np.frombuffer(b"".join(pages), np.int32)
        host[size : size + len(joined)] = joined
        self._staging.send(size + len(joined))
        return _long_chunk(step.chunks, fields)

    def packed(self) -> bytes:
        """The last step, for another rank to `take`."""
        return self._staging.sent()

    def take(self, packed: bytes) -> None:
        words = np.frombuffer(packed, np.int32)
        self._staging.begin()[: len(words)] = words
        self._staging.send(len(words))

    def _pack_decodes(
        self, decodes: list[Decode], fields: Fields, pages: list[bytes], used: int
    ) -> int:
        size, rows = self._page_tokens, len(decodes)
        table: list[int] = []
        stops = []
        for row, (sequence, position, journaled, unsure, drafts) in enumerate(decodes):
            holding, seat, job = sequence.holding, sequence.seat, sequence.job
            assert holding
            known = position < len(sequence.tokens)
            table += (1 + drafts.length, 0 if known else seat, seat if unsure else 0, position)
            table += (journaled, drafts.forced, seat, holding.slot)
            pages.append(holding.pages[: (position + drafts.length) // size + 1].tobytes())
            stops.append(_stop_row(job.sampling.stop_tokens if drafts.length else ()))
            if known:
                fields["plan.tokens"][row, 0] = sequence.tokens[position]
            if drafts.tokens:
                fields["plan.tokens"][row, 1 : 1 + drafts.length] = drafts.tokens
            if job.images:
                fields["plan.rotary_lag"][row] = rotary_lag(job.images, position)
        columns = np.array(table, np.int32).reshape(rows, -1).T
        for name, column in zip(_COLUMNS, columns, strict=True):
            fields[name][:rows] = column
        fields["plan.stops"][:rows] = np.frombuffer(b"".join(stops), np.int32).reshape(rows, -1)
        fields["plan.length"].cumsum(out=fields["row_start"][1:])
        fields["plan.length"].astype(bool).cumsum(out=fields["draft.row_start"][1:])
        ends = fields["plan.position"][:rows] + fields["plan.length"][:rows]
        return self._pack_spans(ends, fields, used)

    def _pack_spans(self, ends: NDArray[np.int32], fields: Fields, used: int) -> int:
        """For rows that attend to at most so many tokens."""
        size, rows = self._page_tokens, len(ends)
        page_counts = (ends - 1) // size + 1
        page_ends = page_counts.cumsum()
        widest = -(-int(page_ends[-1]) // SPANS_WANTED)
        span_counts = -(-page_counts // widest)
        span_ends = span_counts.cumsum()
        spans = int(span_ends[-1])
        row = np.repeat(np.arange(rows), span_counts)
        # A row's spans are of about equal width, so that none ends long before the others.
        nth = np.arange(spans) - (span_ends - span_counts)[row]
        first, end = (page_counts[row] * k // span_counts[row] for k in (nth, nth + 1))
        fields["row_pages"][:rows] = used + page_ends - page_counts
        fields["row_spans"][1 : rows + 1] = span_ends
        fields["span_row"][:spans] = row
        fields["span_pages"][:spans] = fields["row_pages"][row] + first
        fields["span_position"][:spans] = first * size
        fields["span_length"][:spans] = np.minimum(end * size, ends[row]) - first * size
        return used + int(page_ends[-1])

    def _pack_chunks(self, step: Step, fields: Fields, pages: list[bytes], used: int) -> None:
        size, index, tile = self._page_tokens, int(fields["row_start"][-1]), 0
        fields["tile_offset"][:] = len(fields["token"])
        for number, chunk in enumerate(step.chunks):
            assert chunk.sequence.holding
            own = chunk.sequence.holding.pages[: -(-chunk.end // size)]
            length = chunk.end - chunk.start
            at, positions = slice(index, index + length), np.arange(chunk.start, chunk.end)
            fields["token"][at] = chunk.sequence.tokens[chunk.start : chunk.end]
            fields["position"][at] = positions
            fields["entry"][at] = np.asarray(own)[positions // size] * size + positions % size
            for name, value in zip(_PER_CHUNK, (index, length, chunk.start, used), strict=True):
                fields[name][number] = value
            # Latest first: those attend to the most, and should not be left for the end.
            offsets = np.arange(0, length, TILE_TOKENS)[::-1]
            fields["tile_chunk"][tile : tile + len(offsets)] = number
            fields["tile_offset"][tile : tile + len(offsets)] = offsets
            pages.append(own.tobytes())
            index, tile, used = index + length, tile + len(offsets), used + len(own)
        _pack_segments(step.chunks, fields)


@lru_cache(maxsize=1024)
def _stop_row(tokens: tuple[int, ...]) -> bytes:
    return np.array([*tokens, *[-1] * (MAX_STOP_TOKENS - len(tokens))], np.int32).tobytes()


def _pack_adapters(step: Step, fields: Fields) -> None:
    lengths = [1 + decode.drafts.length for decode in step.decodes]
    lengths += [chunk.end - chunk.start for chunk in step.chunks]
    places = np.array([sequence.adapter_place for sequence in step.sequences()], np.int32)
    fields["adapter"][: sum(lengths)] = places.repeat(np.array(lengths, np.intp))


def _pack_images(step: Step, fields: Fields, spare_token: int, spare_rotary: int) -> None:
    rotary = fields["rotary"]
    rotary[:] = fields["position"]
    for chunk, start in zip(step.chunks, fields["chunk_start"].tolist(), strict=False):
        own = slice(start, start + chunk.end - chunk.start)
        for image in chunk.sequence.job.images:
            rotary[own][max(image.end - chunk.start, 0) :] -= image.length - image.side
        if chunk.sequence.job.images:
            in_images = start + np.flatnonzero(fields["token"][own] < 0)
            fields["token"][in_images] = spare_token + in_images
            rotary[in_images] = spare_rotary + in_images


def _long_chunk(chunks: list[Chunk], fields: Fields) -> LongChunk | None:
    pairs = [(chunk.end**2 - chunk.start**2) // 2 for chunk in chunks]
    if max(pairs, default=0) < LONG_CHUNK_PAIRS:
        return None
    number = pairs.index(max(pairs))
    return LongChunk(number, *(int(fields[name][number]) for name in _PER_CHUNK))


def _pack_segments(chunks: list[Chunk], fields: Fields) -> None:
    starts, scanned = fields["chunk_start"].tolist(), 0
    for round, bounds in enumerate(fields["segment_bounds"]):
        bounds[:] = scanned
        for number, chunk in enumerate(chunks):
            if round >= len(chunk.segments):
                continue
            length, read, write = chunk.segments[round]
            at = slice(starts[number], starts[number] + length)
            fields["scan_index"][at] = np.arange(scanned, scanned + length)
            fields["segment_read"][round, number] = -1 if read is None else read
            fields["segment_write"][round, number] = write
            fields["segment_length"][round, number] = length
            starts[number] = at.stop
            scanned += length + -length % SCAN_BLOCK_TOKENS
            bounds[number + 1 :] = scanned


def _aligned(size: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return -(-size // 4) * 4


@lru_cache(maxsize=512)
def _plan(shape: Shape, seats: int, width: int) -> tuple[Places, int]:
    """Each field's place, and where the list of pages begins."""
    places: Places = {}
    offset = _aligned(seats * width)

    def add(names: Iterable[str], used: int, *room: int) -> None:
        nonlocal offset
        for name in names:
            places[name] = offset, room or (used,), used
            offset += _aligned(math.prod(room or (used,)))

    tables = {"tokens": (width,), "stops": (MAX_STOP_TOKENS,)}
    for name in _PLAN:
        add([f"plan.{name}"], shape.rows, seats, *tables.get(name, ()))
    add([*_PER_ROW, *(f"draft.{name}" for name in _PLACED)], shape.rows, seats)
    add(["row_start", "draft.row_start", "row_spans"], shape.rows + 1, seats + 1)
    add(_PER_SPAN, shape.spans, seats + SPANS_WANTED)

    add([*_PLACED, "scan_index"], shape.tokens)
    add(["adapter"], shape.tokens * shape.adapted)
    add(_PER_CHUNK, shape.chunks)
    add(["tile_chunk", "tile_offset"], shape.tiles)
    for name, length in _by_round(shape).items():
        add([name], length, shape.rounds, _aligned(length))
    return places, offset


def _by_round(shape: Shape) -> dict[str, int]:
    lengths = dict.fromkeys(("segment_length", "segment_read", "segment_write"), shape.chunks)
    return lengths | {"segment_bounds": shape.chunks + 1}


def _view(buffer: Any, places: Places) -> dict[str, Any]:
    """Works on a numpy array and on a tensor alike."""
    views = {}
    for name, (offset, room, used) in places.items():
        if len(room) == 1:
            views[name] = buffer[offset : offset + used]
        else:
            table = buffer[offset : offset + room[0] * room[1]].reshape(room)
            views[name] = table[:, :used] if name.startswith("segment") else table[:used]
    return views
