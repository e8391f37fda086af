"""POST /v1/responses."""

import itertools
import secrets
import time
from functools import partial
from typing import Any

from baton.protocol.messages import Sampling
from baton_router.api.blocks import Block, Event, send_blocks
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.prepare import prepare_chat
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.run import ChoiceOutput, Run, running
from baton_router.api.served import Served

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


async def respond(served: Served, exchange: Exchange) -> None:
    read = partial(served.read, exchange, ResponsesRequest)
    body, prepared = await prepare_chat(read, served, exchange)
    async with running(prepared, served, exchange) as run:
        dialect = _Responses(body, prepared.generations[0].sampling, run)
        await send_blocks(run, dialect, exchange, body.stream)


class _Responses:
    def __init__(self, body: ResponsesRequest, sampling: Sampling, run: Run) -> None:
        self._run = run
        self._numbers = itertools.count()
        self._output: list[Event] = []
        self._response: Event = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": body.model,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": body.text or {"format": {"type": "text"}},
            "reasoning": body.reasoning,
            "metadata": body.metadata,
            "store": False,
            "usage": None,
        }

    def opened(self) -> list[Event]:
        return [self._event(name, response=self.whole()) for name in ("created", "in_progress")]

    def begun(self, block: Block) -> list[Event]:
        item = _item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def extended(self, block: Block, text: str) -> list[Event]:
        return [self._about(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=text)]

    def ended(self, block: Block, cut_off: bool) -> list[Event]:
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            events = [self._about(block, done, name=block.name, arguments=block.text)]
        else:
            events = [self._about(block, done, text=block.text)]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        item = _item(block, "incomplete" if cut_off else "completed")
        self._output.append(item)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def closed(self, last: ChoiceOutput) -> list[Event]:
        run, cut_off = self._run, last.finish == "length"
        status = "incomplete" if cut_off else "completed"
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": run.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": run.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": run.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
                "total_tokens": run.prompt_tokens + run.completion_tokens,
            },
        }
        return [self._event(status, response=self.whole())]

    def failed(self, error: ApiError) -> list[Event]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return [self._event("failed", response=self.whole())]

    def whole(self) -> Event:
        return self._response | {"output": list(self._output)}

    def _event(self, event: str, /, **fields: Any) -> Event:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, event: str, /, **fields: Any) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        if event.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(event, item_id=_item_id(block), output_index=block.index, **fields)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Event:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: str) -> Event:
    item: Event = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    item["content"] = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}
