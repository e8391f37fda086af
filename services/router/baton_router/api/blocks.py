"""A reply as a row of blocks, each begun, extended and ended: /v1/responses and /v1/messages."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, named_event
from baton_router.api.run import ChoiceOutput, Run
from baton_router.api.toolbox import Origin

Event = dict[str, Any]
BlockKind = Literal["reasoning", "content", "call"]

_NO_TOOL = Origin("")


@dataclass
class Block:
    index: int
    id: str
    kind: BlockKind
    tool: Origin = _NO_TOOL  # that is called
    parts: list[str] = field(default_factory=list)  # of the text, or of the call's arguments

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Dialect(Protocol):
    """The events of one API. It keeps what it needs to give the `whole` reply at the end."""

    def opened(self) -> list[Event]: ...
    def begun(self, block: Block) -> list[Event]: ...
    def extended(self, block: Block, text: str) -> list[Event]: ...
    def ended(self, block: Block, cut_off: bool) -> list[Event]: ...
    def closed(self, last: ChoiceOutput) -> list[Event]: ...
    def failed(self, error: ApiError) -> list[Event]: ...
    def whole(self) -> Event: ...


async def send_blocks(run: Run, dialect: Dialect, exchange: Exchange, stream: bool) -> None:
    events = block_events(run, dialect, secrets.token_hex(12))
    await send_events(events, dialect, exchange, stream)


async def block_events(
    run: Run, dialect: Dialect, reply_id: str
) -> AsyncGenerator[list[Event], None]:
    """A list for each output. The same outputs and `reply_id` always give the same events."""

    def following(block: Block | None, kind: BlockKind, tool: Origin = _NO_TOOL) -> Block:
        index = block.index + 1 if block else 0
        return Block(index, f"{reply_id}{index:02x}", kind, tool)

    events = dialect.opened()
    block = None
    async for output in run.outputs:
        for kind, text in output.pieces:
            if kind != "arguments" and (block is None or kind == "call" or kind != block.kind):
                events += dialect.ended(block, False) if block else []
                block = following(block, kind, run.tool(text) if kind == "call" else _NO_TOOL)
                events += dialect.begun(block)
            if kind != "call":
                assert block
                block.parts.append(text)
                events += dialect.extended(block, text)
        if output.finish:
            if block is None:  # clients expect at least one
                block = following(None, "content")
                events += dialect.begun(block)
            events += dialect.ended(block, output.finish == "length") + dialect.closed(output)
        yield events
        events = []


async def send_events(
    batches: AsyncGenerator[list[Event], None], dialect: Dialect, exchange: Exchange, stream: bool
) -> None:
    def encoded(events: list[Event]) -> bytes:
        return b"".join(map(named_event, events))

    if stream:
        await exchange.open_stream(lambda error: encoded(dialect.failed(error)))
    async with aclosing(batches):
        async for events in batches:
            if stream and events:
                await exchange.write(encoded(events))
    if stream:
        await exchange.write(b"", last=True)
    else:
        await exchange.reply(dialect.whole())
