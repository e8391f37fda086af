"""Runs a request's generations on the fleet, and turns their tokens into text as they come."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Literal

from baton.protocol import tokens as packed
from baton.protocol.messages import Claim, Logprobs
from baton_router.api.custom_inputs import CustomInputs
from baton_router.api.exchange import Exchange
from baton_router.api.sampling import SamplingBody
from baton_router.api.served import Served
from baton_router.api.tickets import limit_headers
from baton_router.api.toolbox import Origin, Toolbox
from baton_router.generation import Delta, Generation, Progress, Reply
from baton_router.text.detokenizer import Detokenizer
from baton_router.text.parser import END_THINK, THINK, Parser, Syntax
from baton_router.text.scanner import Piece
from baton_router.text.stops import Stops

Finish = Literal["stop", "length", "tool_calls"]

# A reader that never has to wait for its client or its worker lets others run this often.
_TURN_TOKENS = 256


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check: what all routes are translated to."""

    generations: list[Generation]  # one for each prompt, all with the same `n`
    body: SamplingBody
    stops: list[str]
    syntax: Syntax | None = None  # none: all the text is content
    tools: Toolbox | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(packed.count(each.prompt) for each in self.generations)


def tenancy(body: SamplingBody, exchange: Exchange) -> tuple[str, Claim]:
    """The salt and the claim of a request's generations."""
    claim = exchange.account.claim(body.priority)
    exchange.record.priority = claim.priority
    return exchange.account.tenant.salted(body.cache_salt), claim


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
        self._text = Detokenizer(served.tokenizer, hidden)
        self._stops = Stops(prepared.stops, body.include_stop_str_in_output)
        self._parser = Parser(prepared.syntax or Syntax(), self._stops)
        self._stop_tokens = prepared.generations[0].sampling.stop_tokens
        self.tokens = 0
        self.reasoning_tokens = 0

    def output(self, delta: Delta) -> ChoiceOutput:
        text, stops, parser, body = self._text, self._stops, self._parser, self._body
        output = ChoiceOutput(self._index, [], delta.tokens, delta.logprobs, delta.finish)
        pieces = output.pieces
        for count, token in enumerate(delta.tokens, 1):
            self.tokens += 1
            if delta.finish == "stop" and count == len(delta.tokens) and token in self._stop_tokens:
                output.stop = token if token in body.stop_token_ids else None
                if output.stop is None or not body.include_stop_str_in_output:
                    break
            stops.armed = self.tokens > body.min_tokens
            self.reasoning_tokens += parser.thinking
            pieces += parser.feed(text.feed(token))
            if stops.found is not None or parser.done:
                output.finish, output.stop, output.tokens = "stop", None, delta.tokens[:count]
                output.logprobs = delta.logprobs and delta.logprobs[:count]
                break
        if output.finish:
            pieces += parser.end(text.end(), output.finish == "length")
            if stops.found is not None:
                output.finish, output.stop = "stop", stops.found
            elif parser.called and output.finish == "stop":
                output.finish = "tool_calls"
        return output


class Run:
    """A request that has produced its first token, so that its status can be 200."""

    def __init__(
        self, prepared: PreparedRequest, served: Served, reply: Reply, exchange: Exchange
    ) -> None:
        self.reply = reply
        self._exchange = exchange
        # What another router generated, and has counted.
        progress = prepared.generations[0].progress or Progress()
        self._counted = sum(len(delta.tokens) for delta in progress.deltas)
        self.n = prepared.generations[0].n
        hidden = served.tokenizer.special_ids if prepared.body.skip_special_tokens else frozenset()
        if syntax := prepared.syntax:
            markers = [THINK, END_THINK] if syntax.reasoning != "closed" else []
            markers += syntax.calls.tokens if syntax.functions else []
            hidden -= {served.tokenizer.added.get(marker) for marker in markers}
        self._new_choice = partial(_Choice, prepared=prepared, served=served, hidden=hidden)
        self.prompt_tokens = prepared.prompt_tokens
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self._tools = prepared.tools
        self._shows_reasoning = prepared.body.include_reasoning
        self.outputs = self._outputs()

    def tool(self, name: str) -> Origin:
        """The client's tool that a `call` piece names."""
        return self._tools.origin(name) if self._tools else Origin(name)

    @property
    def cached_tokens(self) -> int:
        return self.reply.cached_tokens

    async def _outputs(self) -> AsyncGenerator[ChoiceOutput, None]:
        choices: dict[int, _Choice] = {}
        inputs: dict[int, CustomInputs] = {}
        custom = self._tools if self._tools and self._tools.has_custom else None
        turn_ends = _TURN_TOKENS
        record, ticket = self._exchange.record, self._exchange.ticket
        assert ticket
        async for delta in self.reply:
            if delta.choice not in choices:
                choices[delta.choice] = self._new_choice(delta.choice)
            choice = choices[delta.choice]
            reasoning_before = choice.reasoning_tokens
            output = choice.output(delta)
            if not self._shows_reasoning:
                output.pieces = [piece for piece in output.pieces if piece[0] != "reasoning"]
            if custom:
                own = inputs.setdefault(delta.choice, CustomInputs(custom))
                output.pieces = own.convert(output.pieces, bool(output.finish))
            self.completion_tokens += len(output.tokens)
            if (new := self.completion_tokens - self._counted) > 0:
                self._counted += new
                record.generated_tokens += new
                ticket.spend(new)
            self.reasoning_tokens += choice.reasoning_tokens - reasoning_before
            if output.finish and not delta.finish:
                self.reply.stop(delta.choice)
            yield output
            if self.completion_tokens >= turn_ends:
                turn_ends = self.completion_tokens + _TURN_TOKENS
                await asyncio.sleep(0)


@asynccontextmanager
async def running(
    prepared: PreparedRequest, served: Served, exchange: Exchange
) -> AsyncIterator[Run]:
    exchange.body = b""
    record, progress = exchange.record, prepared.generations[0].progress
    pay(prepared, exchange)
    record.admitted_at = monotonic()
    try:
        with closing(await served.backend.start(*prepared.generations, record=record)) as reply:
            run = Run(prepared, served, reply, exchange)
            exchange.headers["x-baton-decode"] = reply.decode_id
            if reply.prefill_id:
                exchange.headers["x-baton-prefill"] = reply.prefill_id
            async with aclosing(run.outputs):
                yield run
    finally:
        if record.started_at and not (progress and progress.deltas):
            record.prompt_tokens = prepared.prompt_tokens


def pay(prepared: PreparedRequest, exchange: Exchange) -> None:
    """Take the prompts from the tenant's tokens, or refuse the request."""
    assert exchange.ticket
    exchange.ticket.pay(prepared.prompt_tokens, exchange.record)
    exchange.headers |= limit_headers(exchange.account)
