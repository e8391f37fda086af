"""POST /v1/chat/completions."""

import secrets
from typing import Any

from baton.protocol.tokens import unpack
from baton_router.api.chat_request import ChatRequest
from baton_router.api.choices import Envelope, finite, token_label
from baton_router.api.exchange import Exchange
from baton_router.api.prepare import prepared
from baton_router.api.run import ChoiceOutput, running
from baton_router.api.served import Served
from baton_router.text.tokenizer import Tokenizer


async def chat(served: Served, exchange: Exchange) -> None:
    body = served.read(exchange, ChatRequest)
    planned = await prepared(body.to_spec(served.options), served, exchange)
    extra = {}
    if body.return_token_ids:
        extra["prompt_token_ids"] = served.shown_ids(unpack(planned.generations[0].prompt))
    writers = [_Writer(body, served.tokenizer) for _ in range(body.n)]

    async with running(planned, served, exchange) as run:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = Envelope(body, run, exchange, "chatcmpl", kind)
        if body.stream:
            await envelope.open_stream()
            async for output in run.outputs:
                if choice := writers[output.index].choice(output):
                    await exchange.write(envelope.chunk(choice, **extra))
                    extra = {}
            await envelope.end_stream()
            return
        parts: list[list[Any]] = [[] for _ in writers]
        async for output in run.outputs:
            if choice := writers[output.index].choice(output):
                parts[output.index].append(choice)
        await envelope.reply([_joined(chunks) for chunks in parts], **extra)


class _Writer:
    """Writes the chunks of one choice."""

    def __init__(self, body: ChatRequest, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._begun = False
        self._calls = 0

    def choice(self, output: ChoiceOutput) -> dict[str, Any] | None:
        """None if there is nothing to tell yet."""
        body = self._body
        delta: dict[str, Any] = {}
        if not self._begun:
            self._begun = True
            delta["role"] = "assistant"
        for kind, text in output.pieces:
            if kind == "content":
                delta["content"] = delta.get("content", "") + text
            elif kind == "reasoning":
                # vLLM's clients read the first name, and DeepSeek's the second.
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            else:
                self._add_to_calls(delta.setdefault("tool_calls", []), kind, text)
        if not (delta or output.finish or output.logprobs or body.return_token_ids):
            return None

        choice: dict[str, Any] = {
            "index": output.index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": output.finish,
        }
        if output.finish:
            choice["stop_reason"] = output.stop
        if body.logprobs:
            choice["logprobs"] = {"content": self._logprobs(output), "refusal": None}
        if body.return_token_ids:
            choice["token_ids"] = output.tokens
        return choice

    def _add_to_calls(self, calls: list[dict[str, Any]], kind: str, text: str) -> None:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            head = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            calls.append({"index": self._calls} | head)
            self._calls += 1
        elif calls:
            calls[-1]["function"]["arguments"] += text
        else:
            calls.append({"index": self._calls - 1, "function": {"arguments": text}})

    def _logprobs(self, output: ChoiceOutput) -> list[dict[str, Any]]:
        entries = []
        for token, score in zip(output.tokens, output.logprobs or [], strict=True):
            top = list(map(self._entry, score.top_tokens, score.top_logprobs))
            entries.append(self._entry(token, score.logprob) | {"top_logprobs": top})
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_label(token, self._tokenizer, self._body),
            "logprob": finite(logprob),
            "bytes": list(self._tokenizer.spell(token)),
        }


def _joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """The whole choice. Making it from the chunks keeps the two forms of a reply the same."""
    deltas = [chunk.pop("delta") for chunk in chunks]
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
    calls: list[dict[str, Any]] = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", [])):
        if part.pop("index") == len(calls):
            calls.append(part)
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]

    message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if not content and (reasoning or calls):
        message["content"] = None
    whole = chunks[-1] | {"message": message}
    if whole["logprobs"]:
        entries = [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]
        whole["logprobs"] = {"content": entries, "refusal": None}
    if "token_ids" in whole:
        whole["token_ids"] = [token for chunk in chunks for token in chunk["token_ids"]]
    return whole
