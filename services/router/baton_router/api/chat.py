"""POST /v1/chat/completions."""

import secrets
from collections import defaultdict
from functools import partial
from typing import Any

from baton.protocol.tokens import unpack
from baton_router.api import prompt_logprobs
from baton_router.api.chat_request import ChatRequest
from baton_router.api.choices import Envelope, finite, token_label
from baton_router.api.exchange import Exchange, Pieces
from baton_router.api.joined import Joined
from baton_router.api.prepare import prepare_chat
from baton_router.api.run import ChoiceOutput, Run, running
from baton_router.api.served import Served
from baton_router.text.tokenizer import Tokenizer

_CALL_TEXT = {"function": "arguments", "custom": "input"}  # its field, by the type of the call


async def chat(served: Served, exchange: Exchange) -> None:
    read = partial(served.read, exchange, ChatRequest)
    body, prepared = await prepare_chat(read, served, exchange)
    extra: dict[str, Any] = {}
    if body.return_token_ids:
        extra["prompt_token_ids"] = served.shown_ids(unpack(prepared.generations[0].prompt))

    async with running(prepared, served, exchange) as run:
        writers: dict[int, _Writer] = defaultdict(partial(_Writer, body, run, served.tokenizer))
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
        wholes: dict[int, _Whole] = defaultdict(_Whole)
        async for output in run.outputs:
            if choice := writers[output.index].choice(output):
                envelope.keep(wholes[output.index].add(choice), served.options)
        if (most := body.prompt_logprobs) is not None:
            prompt, scores = prepared.generations[0].prompt, run.reply.prompt_logprobs.pop(0, [])
            work = partial(prompt_logprobs.encoded, prompt, scores, most, served.tokenizer)
            lane = served.body_lanes.of(len(prompt) * (1 + most))
            extra["prompt_logprobs"] = await lane.run(work, may_refuse=False)
            envelope.keep(len(extra["prompt_logprobs"]), served.options)
        await envelope.reply([wholes[index].pieces() for index in range(body.n)], **extra)


class _Writer:
    """Writes the chunks of one choice."""

    def __init__(self, body: ChatRequest, run: Run, tokenizer: Tokenizer) -> None:
        self._run = run
        self._body = body
        self._tokenizer = tokenizer
        self._begun = False
        self._calls = 0
        self._type = "function"  # of the latest call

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
            self._type = self._run.tool(text).type
            head = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}", "type": self._type}
            calls.append(head | {self._type: {"name": text, _CALL_TEXT[self._type]: ""}})
            self._calls += 1
        elif calls:
            calls[-1][self._type][_CALL_TEXT[self._type]] += text
        else:
            calls.append({"index": self._calls - 1, self._type: {_CALL_TEXT[self._type]: text}})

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


class _Whole:
    """One choice of a reply that is not streamed: its deltas become a message."""

    def __init__(self) -> None:
        self._joined = Joined()
        self._calls: list[dict[str, Any]] = []
        self._arguments: list[list[str]] = []
        self._told: set[str] = set()

    def add(self, chunk: dict[str, Any]) -> int:
        """Returns how many bytes it grew by."""
        delta, grown = chunk.pop("delta"), 0
        self._told.update(delta)
        for part in delta.pop("tool_calls", []):
            if part.pop("index") == len(self._calls):
                self._calls.append(part)
                self._arguments.append([])
            kind = self._calls[-1]["type"]
            self._arguments[-1].append(part[kind][_CALL_TEXT[kind]])
            grown += len(self._arguments[-1][-1])
        return grown + self._joined.add(chunk | {"message": delta})

    def pieces(self) -> Pieces:
        rest: dict[str, Any] = {}
        if "content" not in self._told:
            rest["content"] = None if self._told & {"reasoning", "tool_calls"} else ""
        rest["refusal"] = None
        for call, arguments in zip(self._calls, self._arguments, strict=True):
            call[call["type"]][_CALL_TEXT[call["type"]]] = "".join(arguments)
            rest["tool_calls"] = self._calls
        self._joined.add({"message": rest})
        return self._joined.pieces()
