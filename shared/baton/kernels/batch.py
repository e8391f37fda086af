"""A step's inputs as the kernels see them: int32 tensors, all views of one buffer.

Tokens lie in one row: first one for each decode row, then the chunks, then padding. Under a CUDA
graph the tensors keep the sizes of the capture, and whatever is unused has a length of zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

TILE_TOKENS = 64
SCAN_BLOCK_TOKENS = TILE_TOKENS


class Shape(NamedTuple):
    """The sizes of a batch's tensors. Equal shapes can replay the same graph."""

    tokens: int
    rows: int
    spans: int
    chunks: int
    tiles: int
    rounds: int


class LongChunk(NamedTuple):
    """One chunk's columns, known on the host, so that it can have a kernel launch of its own."""

    number: int
    start: int
    length: int
    position: int
    pages: int


@dataclass(slots=True)
class Batch:
    shape: Shape
    row_count: Tensor  # [1] the decode rows in use

    # A token of an image has rows of its own, after the last of the embedding and rotary tables.
    token: Tensor  # [tokens]
    carried_from: Tensor  # [tokens] the seat whose newest sample replaces `token`, or 0
    position: Tensor  # [tokens]
    rotary: Tensor  # [tokens] its row in the rotary table: `position`, less after an image
    entry: Tensor  # [tokens] page * page_tokens + offset, where its keys and values go
    scan_index: Tensor  # [tokens] its place when chunks' tokens are ordered round by round

    row_seat: Tensor  # [rows]
    row_slot: Tensor  # [rows]
    row_journaled: Tensor  # [rows] steps in the row's journal, below JOURNAL_STEPS
    row_spans: Tensor  # [rows + 1] where the row's spans begin

    # A span is a run of one decode row's pages, so that one long context fills the device.
    span_row: Tensor  # [spans]
    span_pages: Tensor  # [spans] where in `pages` it begins
    span_length: Tensor  # [spans] in tokens

    chunk_start: Tensor  # [chunks] its first token's index in the batch
    chunk_length: Tensor  # [chunks]
    chunk_position: Tensor  # [chunks] its first token's position in the sequence
    chunk_pages: Tensor  # [chunks] where in `pages` its sequence's pages begin

    # A tile is up to TILE_TOKENS tokens of one chunk.
    tile_chunk: Tensor  # [tiles]
    tile_offset: Tensor  # [tiles] from the chunk's start; past its end if unused

    segment_length: Tensor  # [rounds, chunks]
    segment_bounds: Tensor  # [rounds, chunks + 1] in scan order, each filled up to whole blocks
    segment_read: Tensor  # [rounds, chunks] a slot, or -1 for the zero state
    segment_write: Tensor  # [rounds, chunks]

    pages: Tensor  # every sequence's pages, one after the other
    long_chunk: LongChunk | None  # the one with the most attention, in a step that is no graph


@dataclass(slots=True)
class SampleBatch:
    """How to sample each row of logits."""

    temperature: Tensor  # float32, 0 for greedy
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32, 0 for all
    key_low: Tensor  # int32, with key_high a hash of (seed, choice, position)
    key_high: Tensor  # int32
    seat: Tensor  # int32, where the token is kept for the next step
    greedy: bool  # true of every row
