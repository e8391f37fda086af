"""POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from functools import partial
from typing import Any

import msgspec

from baton_router.api.blocks import Block, Event, send_blocks
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.images import Downloads, prepare_with_images
from baton_router.api.messages_request import CountTokensRequest, MessagesRequest
from baton_router.api.prepare import prepare_chat
from baton_router.api.rendering import render
from baton_router.api.run import ChoiceOutput, Run, running
from baton_router.api.served import Served
from baton_router.api.toolbox import Toolbox
from baton_router.api.truncation import MOST_TOKENS

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create_message(served: Served, exchange: Exchange) -> None:
    read = partial(served.read, exchange, MessagesRequest)
    body, prepared = await prepare_chat(read, served, exchange)
    exchange.headers["request-id"] = exchange.id
    async with running(prepared, served, exchange) as run:
        await send_blocks(run, _Messages(body, run), exchange, body.stream)


async def count_tokens(served: Served, exchange: Exchange) -> None:
    def count(downloads: Downloads) -> int:
        body = served.read(exchange, CountTokensRequest)
        chat = body.chat(Toolbox(served.options), served.options)
        return len(
            render(chat, served, downloads, "messages", MOST_TOKENS, with_hints=False).tokens
        )

    await exchange.reply({"input_tokens": await prepare_with_images(count, served, exchange)})


class _Messages:
    def __init__(self, body: MessagesRequest, run: Run) -> None:
        self._run = run
        self._content: list[Event] = []
        self._message: Event = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def opened(self) -> list[Event]:
        return [{"type": "message_start", "message": self.whole()}]

    def begun(self, block: Block) -> list[Event]:
        start = {"index": block.index, "content_block": _content(block)}
        return [{"type": "content_block_start"} | start]

    def extended(self, block: Block, text: str) -> list[Event]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def ended(self, block: Block, cut_off: bool) -> list[Event]:
        self._content.append(_content(block))
        return [{"type": "content_block_stop", "index": block.index}]

    def closed(self, last: ChoiceOutput) -> list[Event]:
        delta = {"stop_reason": _STOP_REASONS[last.finish or "stop"], "stop_sequence": None}
        if isinstance(last.stop, str):
            delta = {"stop_reason": "stop_sequence", "stop_sequence": last.stop}
        self._message |= delta
        summary = {"type": "message_delta", "delta": delta, "usage": self._usage()}
        return [summary, {"type": "message_stop"}]

    def failed(self, error: ApiError) -> list[Event]:
        return [error.anthropic()]

    def whole(self) -> Event:
        return self._message | {"content": list(self._content), "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        run = self._run
        return {
            "input_tokens": run.prompt_tokens - run.cached_tokens,
            "cache_read_input_tokens": run.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": run.completion_tokens,
        }


def _content(block: Block) -> Event:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        # Some clients drop a block whose signature is empty. Baton never checks one.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    call = {"id": f"toolu_{block.id}", "name": block.tool.name, "input": _arguments(block.text)}
    return {"type": "tool_use"} | call


def _arguments(text: str) -> Any:
    """This API has no place for arguments that are cut off or malformed."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return {}
