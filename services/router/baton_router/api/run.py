"""Runs a request's generations on the fleet, and turns their tokens into text as they come."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from baton.protocol import tokens as packed
from baton.protocol.messages import Logprobs
from baton_router.api.exchange import Exchange
from baton_router.api.sampling import SamplingBody
from baton_router.api.served import Served
from baton_router.generation import Backend, Delta, Generation, Reply
from baton_router.text.detokenizer import Detokenizer
from baton_router.text.parser import END_THINK, THINK, Parser, Syntax
from baton_router.text.scanner import Piece

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check: what all routes are translated to."""

    generations: list[Generation]  # one for each prompt, all with the same `n`
    body: SamplingBody
    stops: list[str]
    syntax: Syntax | None = None  # none: all the text is content


@dataclass(slots=True)
class ChoiceOutput:
    """What one choice gained."""

    index: int  # among the choices of all prompts
    pieces: list[Piece]
    tokens: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None
    stop: str | int | None = None  # the client's stop string or stop token that ended it


class _Choice:
    def __init__(
        self, index: int, prepared: PreparedRequest, served: Served, hidden: frozenset[int]
    ) -> None:
        body = prepared.body
        self._index = index
        self._body = body
        self._text = Detokenizer(
            served.tokenizer, hidden, prepared.stops, body.include_stop_str_in_output
        )
        self._parser = Parser(prepared.syntax) if prepared.syntax else None
        self._stop_tokens = prepared.generations[0].sampling.stop_tokens
        self.tokens = 0
        self.reasoning_tokens = 0

    def output(self, delta: Delta) -> ChoiceOutput:
        text, parser, body = self._text, self._parser, self._body
        output = ChoiceOutput(self._index, [], delta.tokens, delta.logprobs, delta.finish)
        pieces = output.pieces
        for count, token in enumerate(delta.tokens, 1):
            self.tokens += 1
            if delta.finish == "stop" and count == len(delta.tokens) and token in self._stop_tokens:
                output.stop = token if token in body.stop_token_ids else None
                if output.stop is None or not body.include_stop_str_in_output:
                    break
            new = text.feed(token, self.tokens > body.min_tokens)
            if parser:
                self.reasoning_tokens += parser.thinking
                pieces += parser.feed(new)
            elif new:
                pieces.append(("content", new))
            if text.stop is not None or (parser and parser.done):
                output.finish, output.stop, output.tokens = "stop", text.stop, delta.tokens[:count]
                output.logprobs = delta.logprobs and delta.logprobs[:count]
                break
        if output.finish and parser:
            pieces += parser.end(text.end(), output.finish == "length" or text.stop is not None)
            if parser.called and output.finish == "stop" and text.stop is None:
                output.finish = "tool_calls"
        elif output.finish and (rest := text.end()):
            pieces.append(("content", rest))
        return output


class Run:
    """A prepared whose every prompt has produced a token, so that its status can be 200."""

    def __init__(self, prepared: PreparedRequest, served: Served, replies: list[Reply]) -> None:
        self.replies = replies
        self.n = prepared.generations[0].n
        hidden = served.tokenizer.special_ids if prepared.body.skip_special_tokens else frozenset()
        if syntax := prepared.syntax:
            markers = [THINK, END_THINK] if syntax.reasoning != "closed" else []
            markers += [syntax.calls.opener, syntax.calls.closer] if syntax.functions else []
            hidden -= {served.tokenizer.added.get(marker) for marker in markers}
        self._choices = [_Choice(i, prepared, served, hidden) for i in range(self.n * len(replies))]
        self.prompt_tokens = sum(packed.count(each.prompt) for each in prepared.generations)
        self.cached_tokens = sum(reply.cached_tokens for reply in replies)
        self.outputs = self._steps(0) if len(replies) == 1 else self._merged_steps()

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self._choices)

    async def _steps(self, prompt: int) -> AsyncGenerator[ChoiceOutput, None]:
        reply, choices = self.replies[prompt], self._choices[prompt * self.n :]
        async for delta in reply:
            output = choices[delta.choice].output(delta)
            if output.finish and not delta.finish:
                reply.stop(delta.choice)
            yield output

    async def _merged_steps(self) -> AsyncGenerator[ChoiceOutput, None]:
        queue: asyncio.Queue[ChoiceOutput | Exception] = asyncio.Queue(len(self.replies))

        async def forward(prompt: int) -> None:
            try:
                async for output in self._steps(prompt):
                    await queue.put(output)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(self.replies))]
        unfinished = len(self._choices)
        try:
            while unfinished:
                output = await queue.get()
                if isinstance(output, Exception):
                    raise output
                unfinished -= output.finish is not None
                yield output
        finally:
            for task in tasks:
                task.cancel()


@asynccontextmanager
async def running(
    prepared: PreparedRequest, served: Served, exchange: Exchange
) -> AsyncIterator[Run]:
    replies: dict[int, Reply] = {}
    try:
        await _start(prepared.generations, served.backend, replies)
        run = Run(prepared, served, [replies[prompt] for prompt in sorted(replies)])
        exchange.headers["x-baton-decode"] = replies[0].decode_id
        if replies[0].prefill_id:
            exchange.headers["x-baton-prefill"] = replies[0].prefill_id
        async with aclosing(run.outputs):
            yield run
    finally:
        for reply in replies.values():
            reply.close()


async def _start(generations: list[Generation], backend: Backend, into: dict[int, Reply]) -> None:
    """Replies go straight `into` the caller's hands, so that a failure of another leaks none."""

    async def start(prompt: int) -> None:
        into[prompt] = await backend.start(generations[prompt])

    if len(generations) == 1:
        return await start(0)
    try:
        async with asyncio.TaskGroup() as group:
            for prompt in range(len(generations)):
                group.create_task(start(prompt))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
