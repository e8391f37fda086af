"""A step's inputs as the kernels see them: int32 tensors, all views of one buffer.

Tokens lie in one row: first those of the decode rows, then the chunks, then padding. Under a CUDA
graph the tensors keep the sizes of the capture, and whatever is unused has a length of zero.

A decode row has its sequence's newest token, and perhaps drafts. The host plans it before the step
ahead has ended, so `place_rows` works out on the device where its tokens go.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # sizing reads this module, and the launcher starts without torch
    from torch import Tensor

    from baton.kernels.latent import Chosen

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
    width: int = 1  # the most tokens in a decode row
    adapted: bool = False  # some token has a LoRA adapter


class LongChunk(NamedTuple):
    """One chunk's columns, known on the host, so that it can have a kernel launch of its own."""

    number: int
    start: int
    length: int
    position: int
    pages: int


class Progress(NamedTuple):
    """By seat, what its last step left for the next. Seat 0 has never rejected anything."""

    newest: Tensor  # the last token sampled
    rejected: Tensor  # drafts, if it had any


@dataclass(slots=True)
class RowPlan:
    """What the host knows of the decode rows."""

    tokens: Tensor  # [rows, width] the newest, then the drafts, which the draft head may fill in
    length: Tensor  # [rows]
    carried_from: Tensor  # [rows] the seat whose newest sample is the first token, or 0
    behind: Tensor  # [rows] the seat whose rejected drafts come off the next two, or 0
    position: Tensor  # [rows]
    journaled: Tensor  # [rows]
    rotary_lag: Tensor  # [rows]
    stops: Tensor  # [rows, MAX_STOP_TOKENS] no draft is accepted from one of these on
    forced: Tensor  # [rows] as in `Drafts`


@dataclass(slots=True)
class Batch:
    shape: Shape
    plan: RowPlan

    # A token of an image has rows of its own, after the last of the embedding and rotary tables.
    token: Tensor  # [tokens]
    position: Tensor  # [tokens]
    rotary: Tensor  # [tokens] its row in the rotary table: `position`, less after an image
    entry: Tensor  # [tokens] page * page_tokens + offset, where its keys and values go
    scan_index: Tensor  # [tokens] its place when chunks' tokens are ordered round by round
    adapter: Tensor  # [tokens, if the shape is `adapted`] as in `Lora.place`

    row_start: Tensor  # [rows + 1] its first token's index in the batch
    row_seat: Tensor  # [rows]
    row_slot: Tensor  # [rows]
    row_pages: Tensor  # [rows] where in `pages` its sequence's pages begin
    row_position: Tensor  # [rows] of its first token
    row_journaled: Tensor  # [rows] tokens in the row's journal, which has room for the row's own
    row_spans: Tensor  # [rows + 1] where the row's spans begin

    # A span is a run of one decode row's pages, so that one long context fills the device.
    span_row: Tensor  # [spans]
    span_pages: Tensor  # [spans] where in `pages` it begins
    span_position: Tensor  # [spans] of its first token
    span_length: Tensor  # [spans] in tokens, of which the last may lie past the row's end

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

    pages: Tensor  # the whole buffer, which ends in every sequence's pages
    long_chunk: LongChunk | None  # the one with the most attention, in a step that is no graph
    chosen: Chosen | None = None  # by the last indexer that ran, for the layers that have none
    origins: Tensor | None = None  # once `windowed.origins` has worked them out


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
