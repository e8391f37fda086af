"""Sends a workload to a server, on schedule or from a fixed number of clients."""

import asyncio
import json
import secrets
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from baton.errors import SetupError
from baton_loadtest.client import Client
from baton_loadtest.dialogue import Author, ChatDialogue, TokenDialogue
from baton_loadtest.options import ServerOptions
from baton_loadtest.record import Record
from baton_loadtest.workload import Conversation, Turn, Workload


class Generator:
    """One run. If it is cancelled, `records` keeps the requests that had ended."""

    def __init__(self, client: Client, workload: Workload, options: ServerOptions) -> None:
        self.records: list[Record] = []
        self.in_flight = 0
        self._client = client
        self._workload = workload
        self._options = options
        self._extra = parse_extra_body(options.extra_body)
        self._author = Author(secrets.token_hex(8), options.vocab)
        self._deadline = float("inf")

    async def run(self) -> None:
        start, conversations = perf_counter(), iter(self._workload)
        if duration := self._workload.options.duration:
            self._deadline = start + duration
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(self._workload.clients, self._workload.limit or 1 << 30)):
                tasks.create_task(self._client_loop(conversations))
            for conversation in () if self._workload.clients else conversations:
                await _sleep_until(start + conversation.at)
                tasks.create_task(self._converse(conversation, start + conversation.at))

    async def _client_loop(self, conversations: Iterator[Conversation]) -> None:
        while perf_counter() < self._deadline and (conversation := next(conversations, None)):
            await self._converse(conversation, perf_counter())

    async def _converse(self, conversation: Conversation, planned: float) -> None:
        dialogue: ChatDialogue | TokenDialogue
        if self._options.endpoint == "chat":
            dialogue = ChatDialogue(self._author, conversation)
        else:
            dialogue = TokenDialogue(self._author, conversation, self._workload.keeps_replies)
        for turn in conversation.turns:
            goes_on = turn is not conversation.turns[-1]
            planned += turn.think_s
            if planned > self._deadline:
                return
            await _sleep_until(planned)
            record = Record(planned)
            self.in_flight += 1
            reply = await self._client.ask(self._body(dialogue, turn, goes_on), record)
            self.in_flight -= 1
            self.records.append(record)
            planned = record.ended
            if goes_on and isinstance(dialogue, ChatDialogue):
                dialogue.hear(turn, "".join(reply.text))
            elif goes_on and isinstance(dialogue, TokenDialogue):
                dialogue.hear(turn, reply.token_ids)

    def _body(
        self, dialogue: ChatDialogue | TokenDialogue, turn: Turn, goes_on: bool
    ) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": turn.output_tokens, "temperature": 0}
        extensions: dict[str, Any] = {"ignore_eos": True}
        if turn.body:
            body |= turn.body
            if self._options.endpoint == "chat" and isinstance(body.get("prompt"), str):
                body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
            # Real prompts are the same on every run, and stop where the model stops.
            extensions = {"cache_salt": self._author.nonce}
        elif isinstance(dialogue, ChatDialogue):
            body["messages"] = dialogue.ask(turn)
        else:
            body["prompt"] = dialogue.ask(turn).tolist()
            if goes_on and self._workload.keeps_replies:
                extensions["return_token_ids"] = True
        return body | (extensions if self._options.extensions else {}) | self._extra


def parse_extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        raise SetupError(f"--extra-body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise SetupError("""--extra-body takes an object, such as '{"temperature": 0.7}'.""")
    if fixed := fields.keys() & {"stream", "n", "prompt", "messages", "max_tokens"}:
        raise SetupError(f"--extra-body may not set {min(fixed)}: the measurement depends on it.")
    return fields


async def _sleep_until(time: float) -> None:
    """It yields even when late, so that a generator that is behind still reads its streams."""
    await asyncio.sleep(time - perf_counter())
    while (left := time - perf_counter()) > 0:  # an event loop's timers may fire early
        await asyncio.sleep(left)
