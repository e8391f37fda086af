"""Writes a step into the flat buffer that kernels read as a Batch."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.staging import Staging
from baton.kernels.batch import SCAN_BLOCK_TOKENS, TILE_TOKENS, Batch, LongChunk, Shape
from baton.protocol.images import rotary_lag
from baton.scheduler.step import MAX_SEGMENTS, Chunk, Decode, Step

# Decode rows' pages are cut into about this many spans, so a step has at most that plus its rows.
SPANS_WANTED = 128
LONG_CHUNK_PAIRS = 1 << 23  # of a query and a key

Fields = dict[str, NDArray[np.int32]]

_PER_TOKEN = ("token", "carried_from", "position", "rotary", "entry", "scan_index")
_PER_ROW = ("row_seat", "row_slot", "row_journaled")
_PER_SPAN = ("span_row", "span_pages", "span_length")
_PER_CHUNK = ("chunk_start", "chunk_length", "chunk_position", "chunk_pages")


def shape_for(tokens: int, rows: int, chunks: int, rounds: int) -> Shape:
    """The shape that holds any step with at most these."""
    spans = rows + SPANS_WANTED if rows else 0
    tiles = tokens // TILE_TOKENS + chunks if chunks else 0
    return Shape(tokens, rows, spans, chunks, tiles, rounds)


def measure(step: Step) -> Shape:
    rows = len(step.decodes)
    rounds = max((len(chunk.segments) for chunk in step.chunks), default=0)
    return shape_for(rows + step.prefill_tokens, rows, len(step.chunks), rounds)


class Packer:
    def __init__(
        self,
        page_tokens: int,
        max_tokens: int,
        seats: int,
        max_pages: int,
        device: torch.device,
        first_spares: tuple[int, int] = (0, 0),
    ) -> None:
        self._first_spares = first_spares  # where the embedding's and the rotary table's begin
        self._page_tokens = page_tokens
        self._front = _aligned(seats)
        _, size = _plan(shape_for(max_tokens, seats, seats, MAX_SEGMENTS), self._front)
        self._staging = Staging(size + seats * max_pages, device)
        # The tokens whose logits are wanted. They come first, so their place suits every shape.
        self.result_tokens = self._staging.on_device[:seats]

    def batch(self, shape: Shape, long_chunk: LongChunk | None = None) -> Batch:
        """The device's view of whichever step was packed last, if that was in this shape."""
        (places, size), buffer = _plan(shape, self._front), self._staging.on_device
        return Batch(shape, **_view(buffer, places), pages=buffer[size:], long_chunk=long_chunk)

    def pack(self, step: Step, shape: Shape) -> LongChunk | None:
        places, size = _plan(shape, self._front)
        host = self._staging.begin()
        host[:size] = 0
        fields = _view(host, places)
        pages: list[bytes] = []
        used = self._pack_decodes(step.decodes, fields, pages) if step.decodes else 0
        host[: len(step.decodes)] = np.arange(len(step.decodes))
        if shape.chunks:
            self._pack_chunks(step, fields, pages, used)
            lasts = fields["chunk_start"] + fields["chunk_length"] - 1
            host[len(step.decodes) :][: len(step.chunks)] = lasts[: len(step.chunks)]
        _pack_images(step, fields, *self._first_spares)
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

    def _pack_decodes(self, decodes: list[Decode], fields: Fields, pages: list[bytes]) -> int:
        size, rows = self._page_tokens, len(decodes)
        table: list[int] = []
        for decode in decodes:
            sequence, position, _ = decode
            holding = sequence.holding
            assert holding
            known = position < len(sequence.tokens)
            token = sequence.tokens[position] if known else 0
            page = holding.pages[position // size]
            table += (token, known, position, page, sequence.seat, holding.slot, decode.journaled)
            pages.append(holding.pages[: position // size + 1].tobytes())
        columns = np.array(table, np.int32).reshape(rows, -1).T
        tokens, knowns, positions, last_pages, seats, slots, journaled = columns
        fields["token"][:rows] = tokens
        fields["carried_from"][:rows] = np.where(knowns, 0, seats)
        fields["position"][:rows] = positions
        fields["entry"][:rows] = last_pages * size + positions % size
        fields["row_seat"][:rows] = seats
        fields["row_slot"][:rows] = slots
        fields["row_journaled"][:rows] = journaled

        page_counts = positions // size + 1
        page_ends = page_counts.cumsum()
        widest = -(-int(page_ends[-1]) // SPANS_WANTED)
        span_counts = -(-page_counts // widest)
        span_ends = span_counts.cumsum()
        spans = int(span_ends[-1])
        row = np.repeat(np.arange(rows), span_counts)
        # A row's spans are of about equal width, so that none ends long before the others.
        nth = np.arange(spans) - (span_ends - span_counts)[row]
        first, end = (page_counts[row] * k // span_counts[row] for k in (nth, nth + 1))
        fields["row_count"][0] = rows
        fields["row_spans"][1 : rows + 1] = span_ends
        fields["span_row"][:spans] = row
        fields["span_pages"][:spans] = (page_ends - page_counts)[row] + first
        fields["span_length"][:spans] = np.minimum(end * size, positions[row] + 1) - first * size
        return int(page_ends[-1])

    def _pack_chunks(self, step: Step, fields: Fields, pages: list[bytes], used: int) -> None:
        size, index, tile = self._page_tokens, len(step.decodes), 0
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


def _pack_images(step: Step, fields: Fields, spare_token: int, spare_rotary: int) -> None:
    rotary = fields["rotary"]
    rotary[:] = fields["position"]
    for row, (sequence, position, _) in enumerate(step.decodes):
        if sequence.job.images:
            rotary[row] -= rotary_lag(sequence.job.images, position)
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


@lru_cache(maxsize=256)
def _plan(shape: Shape, offset: int) -> tuple[dict[str, tuple[int, int | None, int]], int]:
    """Each field's (offset, rows or None, length), and where the list of pages begins."""
    lengths = {"row_count": 1, "row_spans": shape.rows + 1}
    lengths |= dict.fromkeys(_PER_TOKEN, shape.tokens) | dict.fromkeys(_PER_ROW, shape.rows)
    lengths |= dict.fromkeys(_PER_SPAN, shape.spans) | dict.fromkeys(_PER_CHUNK, shape.chunks)
    lengths |= {"tile_chunk": shape.tiles, "tile_offset": shape.tiles}
    per_round = {"segment_bounds": shape.chunks + 1}
    per_round |= dict.fromkeys(("segment_length", "segment_read", "segment_write"), shape.chunks)
    places = {}
    for name, length in (lengths | per_round).items():
        rows = shape.rounds if name in per_round else None
        places[name] = offset, rows, length
        offset += _aligned(length) * (1 if rows is None else rows)
    return places, offset


def _view(buffer: Any, places: dict[str, tuple[int, int | None, int]]) -> dict[str, Any]:
    """Works on a numpy array and on a tensor alike."""
    views = {}
    for name, (offset, rows, length) in places.items():
        if rows is None:
            views[name] = buffer[offset : offset + length]
        else:
            stride = _aligned(length)
            views[name] = buffer[offset : offset + rows * stride].reshape(rows, stride)[:, :length]
    return views
