"""Reads traces in Mooncake's and Azure's formats, and files of real prompts."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from baton_loadtest.table import Row, read_rows, read_times

BLOCK_TOKENS = 512
_INPUT = ("input_length", "ContextTokens")
_OUTPUT = ("output_length", "GeneratedTokens")
_TIME_UNITS = {"timestamp": 1e-3, "timestamp_ms": 1e-3, "timestamp_s": 1.0}
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "output_length", "output_tokens")


@dataclass(frozen=True, slots=True)
class Traced:
    at: float  # seconds after the first request
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...]  # equal ids are equal runs of BLOCK_TOKENS; empty if not known


@dataclass(frozen=True, slots=True)
class Prompt:
    body: dict[str, Any]  # `prompt` or `messages`, and perhaps `tools`
    max_tokens: int | None


def read_trace(path: Path) -> list[Traced]:
    """In the order of arrival."""
    rows = read_rows(path, _INPUT)
    lengths = [(row.count(row.need(_INPUT)), row.count(row.need(_OUTPUT))) for row in rows]
    times = _times(rows)
    first = min(times)
    trace = [
        Traced(round(at - first, 6), prompt, reply, _blocks(row, prompt))
        for row, at, (prompt, reply) in zip(rows, times, lengths, strict=True)
    ]
    return _join_turns(sorted(trace, key=lambda traced: traced.at))


def read_prompts(path: Path) -> list[Prompt]:
    prompts = []
    for row in read_rows(path, ("prompt",)):
        name = row.need(("prompt", "messages"))
        value = row.get(name)
        if name == "prompt" and not (isinstance(value, str) or _is_list_of(value, int)):
            raise row.fault("prompt is neither text nor a list of token ids")
        if name == "messages" and not (
            _is_list_of(value, dict) and all("role" in m for m in value)
        ):
            raise row.fault("messages is not a list of objects that each have a `role`")
        tools = {"tools": row.get("tools")} if name == "messages" and row.get("tools") else {}
        limit = row.find(_REPLY_LIMITS)
        prompts.append(Prompt({name: value} | tools, row.count(limit) if limit else None))
    return prompts


def _join_turns(trace: list[Traced]) -> list[Traced]:
    """Give a prompt's last, partial block the id of the block that its next turn has there.

    The hash of a partial block differs from that of the block it grows into, so by the ids alone
    a next turn would leave its conversation up to 511 tokens early. That costs a cache of pages
    little, but a recurrent model its checkpoint at the prompt's end.
    """
    latest: dict[int, Traced] = {}  # by last whole block
    grown: dict[int, int] = {}
    for traced in trace:
        blocks = traced.blocks
        # Not from the first block, which unrelated prompts share as their system prompt.
        for whole, following in pairwise(blocks[1:]):
            before = latest.get(whole)
            if before and traced.input_tokens >= before.input_tokens + max(before.output_tokens, 1):
                if following not in grown and following != before.blocks[-1]:
                    grown.setdefault(before.blocks[-1], following)
                del latest[whole]
        if len(blocks) > max(traced.input_tokens // BLOCK_TOKENS, 2):
            latest[blocks[-2]] = traced
    for block in reversed(grown):  # a partial block may grow into another
        grown[block] = grown.get(grown[block], grown[block])
    return [
        replace(traced, blocks=(*traced.blocks[:-1], grown[traced.blocks[-1]]))
        if traced.blocks and traced.blocks[-1] in grown
        else traced
        for traced in trace
    ]


def _times(rows: list[Row]) -> list[float]:
    name = rows[0].need(_TIME_UNITS)
    if rows[0].number(name) is None:
        return read_times(rows, name)
    if name == "timestamp" and not rows[0].find(("input_length",)):
        raise rows[0].fault(
            f"the timestamp {rows[0].get(name)} has no unit: write dates, or name the column "
            "timestamp_s or timestamp_ms"
        )
    times = []
    for row in rows:
        if (number := row.number(row.need((name,)))) is None:
            raise row.fault(f"{name} is {row.get(name)!r}, where the first row has a number")
        times.append(number * _TIME_UNITS[name])
    return times


def _blocks(row: Row, tokens: int) -> tuple[int, ...]:
    ids = row.get("hash_ids")
    if ids is None or ids == []:
        return ()
    if isinstance(ids, str):
        ids = ids.strip("[]").replace(",", " ").split()
    try:
        blocks = tuple(int(str(id).removesuffix(".0")) for id in ids)
    except (TypeError, ValueError):
        raise row.fault("hash_ids is not a list of whole numbers") from None
    if not tokens // BLOCK_TOKENS <= len(blocks) <= -(-tokens // BLOCK_TOKENS):
        raise row.fault(
            f"it has {len(blocks)} hash_ids for {tokens} tokens, not one for each {BLOCK_TOKENS}"
        )
    return blocks


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)
