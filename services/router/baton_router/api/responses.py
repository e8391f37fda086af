"""A response of /v1/responses, and its events. They depend on no clock and no chance."""

import itertools
from collections.abc import AsyncGenerator
from typing import Any

from baton.protocol.messages import Sampling
from baton_router.api.arguments import salvaged
from baton_router.api.blocks import Block, Event, block_events
from baton_router.api.errors import ApiError
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.run import ChoiceOutput, Run

# By the kind of a block, or for a call by the type of its tool.
_ID_PREFIXES = {
    "reasoning": "rs",
    "content": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponseEvents:
    _run: Run

    def __init__(self, body: ResponsesRequest, sampling: Sampling, id: str, created: int) -> None:
        self._numbers = itertools.count()
        self._output: list[Event] = []
        self._response: Event = {
            "id": id,
            "object": "response",
            "created_at": created,
            "status": "queued" if body.background else "in_progress",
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
            "truncation": body.truncation,
            "max_tool_calls": body.max_tool_calls,
            "metadata": body.metadata,
            "store": body.store,
            "background": body.background,
            "previous_response_id": body.previous_response_id,
            "usage": None,
        }

    def of(self, run: Run) -> AsyncGenerator[list[Event], None]:
        self._run = run
        return block_events(run, self, self._response["id"].removeprefix("resp_"))

    def queued(self) -> list[Event]:
        """What a background response says before it runs."""
        return [self._event(name, response=self.whole()) for name in ("created", "queued")]

    def not_stored(self) -> None:
        self._response["store"] = False

    def opened(self) -> list[Event]:
        self._response["status"] = "in_progress"
        names = ["in_progress"] if self._response["background"] else ["created", "in_progress"]
        return [self._event(name, response=self.whole()) for name in names]

    def begun(self, block: Block) -> list[Event]:
        item = _item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def extended(self, block: Block, text: str) -> list[Event]:
        name = _TEXT_EVENTS.get(_kind(block))
        return [self._about(block, f"{name}.delta", delta=text)] if name else []

    def ended(self, block: Block, cut_off: bool) -> list[Event]:
        kind, events = _kind(block), []
        done = f"{_TEXT_EVENTS.get(kind)}.done"
        if kind == "function":
            events.append(self._about(block, done, name=block.tool.name, arguments=block.text))
        elif kind == "custom":
            events.append(self._about(block, done, input=block.text))
        elif block.kind != "call":
            events.append(self._about(block, done, text=block.text))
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
        self.not_stored()
        self._response |= {"status": "failed", "error": failure(error)}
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


def failure(error: ApiError) -> dict[str, str]:
    code = "server_error" if error.status >= 500 else "invalid_prompt"
    return {"code": "rate_limit_exceeded" if error.status == 429 else code, "message": str(error)}


def _kind(block: Block) -> str:
    return block.tool.type if block.kind == "call" else block.kind


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[_kind(block)]}_{block.id}"


def _part(block: Block) -> Event:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, status: str) -> Event:
    item: Event = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        return item | {"call_id": f"call_{block.id}"} | _call(block)
    item["content"] = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _call(block: Block) -> Event:
    tool = block.tool
    if tool.type == "tool_search":
        arguments = salvaged(block.text or "{}")
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.type == "custom":
        return {"type": "custom_tool_call"} | named | {"input": block.text}
    return {"type": "function_call"} | named | {"arguments": block.text}
