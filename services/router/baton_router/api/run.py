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
class Plan:
    """A request that has passed every check: what all routes are translated to."""

    generations: list[Generation]  # one for each prompt, all with the same `n`
    body: SamplingBody
    stops: list[str]
    syntax: Syntax | None = None  # none: all the text is content


@dataclass(slots=True)
class Step:
    """What one choice gained."""

    index: int  # among the choices of all prompts
    pieces: list[Piece]
    tokens: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None
    stop: str | int | None = None  # the client's stop string or stop token that ended it


class _Choice:
    def __init__(self, index: int, plan: Plan, served: Served, hidden: frozenset[int]) -> None:
        body = plan.body
        self._index = index
        self._body = body
        self._text = Detokenizer(
            served.tokenizer, hidden, plan.stops, body.include_stop_str_in_output
        )
        self._parser = Parser(plan.syntax) if plan.syntax else None
        self._stop_tokens = plan.generations[0].sampling.stop_tokens
        self.tokens = 0
        self.reasoning_tokens = 0

    def step(self, delta: Delta) -> Step:
        text, parser, body = self._text, self._parser, self._body
        step = Step(self._index, [], delta.tokens, delta.logprobs, delta.finish)
        pieces = step.pieces
        for count, token in enumerate(delta.tokens, 1):
            self.tokens += 1
            if delta.finish == "stop" and count == len(delta.tokens) and token in self._stop_tokens:
                step.stop = token if token in body.stop_token_ids else None
                if step.stop is None or not body.include_stop_str_in_output:
                    break
            new = text.feed(token, self.tokens > body.min_tokens)
            if parser:
                self.reasoning_tokens += parser.thinking
                pieces += parser.feed(new)
            elif new:
                pieces.append(("content", new))
            if text.stop is not None or (parser and parser.done):
                step.finish, step.stop, step.tokens = "stop", text.stop, delta.tokens[:count]
                step.logprobs = delta.logprobs and delta.logprobs[:count]
                break
        if step.finish and parser:
            pieces += parser.end(text.end(), step.finish == "length" or text.stop is not None)
            if parser.called and step.finish == "stop" and text.stop is None:
                step.finish = "tool_calls"
        elif step.finish and (rest := text.end()):
            pieces.append(("content", rest))
        return step


class Run:
    """A plan whose every prompt has produced a token, so that its status can be 200."""

    def __init__(self, plan: Plan, served: Served, replies: list[Reply]) -> None:
        self.replies = replies
        self.n = plan.generations[0].n
        hidden = served.tokenizer.special_ids if plan.body.skip_special_tokens else frozenset()
        if syntax := plan.syntax:
            markers = [THINK, END_THINK] if syntax.reasoning != "closed" else []
            markers += [syntax.calls.opener, syntax.calls.closer] if syntax.functions else []
            hidden -= {served.tokenizer.added.get(marker) for marker in markers}
        self._choices = [_Choice(i, plan, served, hidden) for i in range(self.n * len(replies))]
        self.prompt_tokens = sum(packed.count(each.prompt) for each in plan.generations)
        self.cached_tokens = sum(reply.cached_tokens for reply in replies)
        self.steps = self._steps(0) if len(replies) == 1 else self._merged_steps()

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self._choices)

    async def _steps(self, prompt: int) -> AsyncGenerator[Step, None]:
        reply, choices = self.replies[prompt], self._choices[prompt * self.n :]
        async for delta in reply:
            step = choices[delta.choice].step(delta)
            if step.finish and not delta.finish:
                reply.stop(delta.choice)
            yield step

    async def _merged_steps(self) -> AsyncGenerator[Step, None]:
        queue: asyncio.Queue[Step | Exception] = asyncio.Queue(len(self.replies))

        async def forward(prompt: int) -> None:
            try:
                async for step in self._steps(prompt):
                    await queue.put(step)
            except Exception as error:
                await queue.put(error)

        tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(self.replies))]
        unfinished = len(self._choices)
        try:
            while unfinished:
                step = await queue.get()
                if isinstance(step, Exception):
                    raise step
                unfinished -= step.finish is not None
                yield step
        finally:
            for task in tasks:
                task.cancel()


@asynccontextmanager
async def running(plan: Plan, served: Served, exchange: Exchange) -> AsyncIterator[Run]:
    replies: dict[int, Reply] = {}
    try:
        await _start(plan.generations, served.backend, replies)
        run = Run(plan, served, [replies[prompt] for prompt in sorted(replies)])
        exchange.headers["x-baton-decode"] = replies[0].decode_id
        if replies[0].prefill_id:
            exchange.headers["x-baton-prefill"] = replies[0].prefill_id
        async with aclosing(run.steps):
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
