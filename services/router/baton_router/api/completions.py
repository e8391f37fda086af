"""POST /v1/completions."""

from collections import defaultdict
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
from msgspec.structs import replace

from baton.protocol.messages import Logprobs
from baton.protocol.tokens import count, pack, unpack
from baton_router.api import prompt_logprobs
from baton_router.api.body import Count, Token, check_limit
from baton_router.api.choices import ChoicesBody, Envelope, finite, token_label
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.formats import check_schema
from baton_router.api.grammars import GrammarSpec, enforce
from baton_router.api.joined import Joined
from baton_router.api.run import ChoiceOutput, PreparedRequest, running, tenancy
from baton_router.api.sampling import (
    check_min_tokens,
    check_tokens,
    choose_seed,
    sampling,
    stop_strings,
)
from baton_router.api.served import Served
from baton_router.api.thinking import can_limit, cannot_limit, thinking_budget
from baton_router.api.truncation import MOST_TOKENS, kept_tokens
from baton_router.generation import Generation
from baton_router.text.detokenizer import Detokenizer
from baton_router.text.grammar import build
from baton_router.text.tokenizer import Tokenizer, TooManyTokens

_DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API
_SCORED_AT_ONCE = 512  # tokens of an echo that are objects at one time


class CompletionRequest(ChoicesBody, kw_only=True):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = ChoicesBody.NEUTRAL | {
        "suffix": [""],
        "prompt_embeds": [],
    }

    prompt: str | list[Token | str | list[Token]]
    max_tokens: Count | None = None
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or self.return_token_ids or self.prompt_logprobs is not None


async def complete(served: Served, exchange: Exchange) -> None:
    served.check_room(exchange)
    work = partial(_prepare, served, exchange)
    body, prepared, grammars = await served.prepare(exchange, work)
    prepared = await enforce(prepared, grammars, served, exchange)
    writers: dict[int, _Writer] = defaultdict(partial(_Writer, body, served.tokenizer))
    wholes: dict[int, Joined] = defaultdict(Joined)
    openings: dict[int, _Opening] = {}  # by prompt, if the reply repeats it

    async with running(prepared, served, exchange) as run:
        envelope = Envelope(body, run, exchange, "cmpl", "text_completion")
        if body.max_tokens == 0:
            envelope.completion_tokens = 0
        if body.stream:
            await envelope.open_stream()
        async for output in run.outputs:
            prompt, opening = output.index // body.n, None
            if body.repeats_prompt and output.index not in writers:
                if prompt not in openings:
                    scores = run.reply.prompt_logprobs.pop(prompt, [])
                    openings[prompt] = await _open(body, prepared, prompt, scores, served)
                opening = openings[prompt]
                writers[output.index].offsets.length = opening.length
            choice = writers[output.index].choice(output)
            if not body.stream:
                envelope.keep(wholes[output.index].add(choice), served.options)
            elif opening:
                (first := Joined()).add(choice)
                await envelope.write_chunk(first.pieces(opening))
            else:
                await exchange.write(envelope.chunk(choice))
        if body.stream:
            await envelope.end_stream()
        else:
            await envelope.reply(
                [wholes[index].pieces(openings.get(index // body.n)) for index in sorted(wholes)]
            )


def _prepare(
    served: Served, exchange: Exchange
) -> tuple[CompletionRequest, PreparedRequest, list[GrammarSpec]]:
    body, options = served.read(exchange, CompletionRequest), served.options
    if body.max_tokens == 0 and not body.echo:
        raise ApiError("max_tokens", "it must be at least 1, unless `echo` is set.")
    logprobs = body.logprobs or 0
    check_limit("logprobs", logprobs, "alternatives", options.max_logprobs, "--max-logprobs")
    prompt_logprobs.check_request(body, options)
    if body.thinking_token_budget >= 0 and not can_limit(served.tokenizer):
        raise cannot_limit()
    stops = stop_strings(body.stop, options)
    content, param = body.content_format(options)
    grammars = []
    if content:
        size = check_schema(param, content.value, options)
        grammars.append(
            GrammarSpec(param, size, partial(build, served.tokenizer.added, None, content))
        )

    prompts = _prompts(body)
    choices_param = "n" if body.n > 1 else "prompt"
    check_limit(
        choices_param, len(prompts) * body.n, "choices", options.max_choices, "--max-choices"
    )
    wanted = body.logprobs if body.echo else None, body.prompt_logprobs
    scored = max((each for each in wanted if each is not None), default=None)
    shared = sampling(
        body, served.source, served.tokenizer, body.min_tokens, bool(content), body.logprobs, scored
    )
    salt, claim = tenancy(body, exchange)
    adapter = served.adapter(body.model, exchange)
    generations = []
    for prompt in prompts:
        tokens = _tokens(prompt, body, served)
        # A worker always samples one token, which a request for none does not get to see.
        asked = None if body.max_tokens is None else max(body.max_tokens, 1)
        max_tokens = served.reply_length(count(tokens), asked, "prompt", "max_tokens")
        if asked is None:
            max_tokens = min(max_tokens, max(_DEFAULT_MAX_TOKENS, body.min_tokens))
        check_min_tokens(body, max_tokens)
        own = replace(shared, max_tokens=max_tokens, seed=choose_seed(body))
        if 0 <= (most := body.thinking_token_budget) < max_tokens:
            budget = thinking_budget(most, unpack(tokens), True, served.tokenizer)
            own = replace(own, thinking_budget=budget)
        generations.append(
            Generation(exchange.id, tokens, own, body.n, salt, claim=claim, adapter=adapter)
        )
    if body.repeats_prompt and (body.n > 1 or scored is not None):
        param = "echo" if body.echo else "return_token_ids" if scored is None else "prompt_logprobs"
        echoed = body.n * sum(count(each.prompt) for each in generations)
        prompt_logprobs.check_size(param, echoed, scored, options)
    return body, PreparedRequest(generations, body, stops), grammars


def _is_one_list_of_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))


def _prompts(body: CompletionRequest) -> list[Any]:
    single = isinstance(body.prompt, str) or _is_one_list_of_tokens(body.prompt)
    return [body.prompt] if single else cast(list[Any], body.prompt)


def _tokens(prompt: Any, body: CompletionRequest, served: Served) -> bytes:
    limit = served.max_model_len
    room = limit - (_DEFAULT_MAX_TOKENS if body.max_tokens is None else max(body.max_tokens, 1))
    try:
        if isinstance(prompt, str):
            most = limit if body.truncate_prompt_tokens is None else MOST_TOKENS
            prompt = served.tokenizer.encode(prompt, body.add_special_tokens, most)
        tokens = pack(prompt[kept_tokens(len(prompt), body, room)])
    except TooManyTokens:
        raise served.too_long("prompt") from None
    except TypeError:
        raise ApiError("prompt", "a list cannot mix token ids with prompts.") from None
    check_tokens("prompt", int(np.frombuffer(tokens, np.int32).max(initial=0)), served.source)
    return tokens


class _Writer:
    """Writes the chunks of one choice."""

    def __init__(self, body: CompletionRequest, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        hidden = tokenizer.special_ids if body.skip_special_tokens else frozenset()
        self.offsets = Detokenizer(tokenizer, hidden)

    def choice(self, output: ChoiceOutput) -> dict[str, Any]:
        body = self._body
        if body.max_tokens == 0:
            output = ChoiceOutput(output.index, [], [], [], "length")
        choice: dict[str, Any] = {
            "index": output.index,
            "text": "".join([text for _, text in output.pieces]),
            "logprobs": None,
            "finish_reason": output.finish,
        }
        if output.finish:
            choice["stop_reason"] = output.stop
        if body.logprobs is not None:
            choice["logprobs"] = self.logprobs(output.tokens, output.logprobs or [])
        if body.return_token_ids:
            choice["token_ids"] = output.tokens
        return choice

    def logprobs(self, tokens: list[int], scores: list[Any]) -> dict[str, list[Any]]:
        label = partial(token_label, tokenizer=self._tokenizer, body=self._body)
        offsets = []
        for token in tokens:
            offsets.append(self.offsets.length)
            self.offsets.feed(token)

        def top(token: int, score: Logprobs) -> dict[str, float]:
            ranked = [
                *zip(score.top_tokens[: self._body.logprobs], score.top_logprobs, strict=False),
                (token, score.logprob),
            ]
            labelled: dict[str, float] = {}
            for other, logprob in ranked:  # tokens that are parts of characters share a label
                labelled.setdefault(label(other), finite(logprob))
            return labelled

        return {
            "tokens": [label(token) for token in tokens],
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [s and top(token, s) for token, s in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }


class _Opening(Joined):
    """What every choice of one prompt begins with."""

    length = 0  # of its text


async def _open(
    body: CompletionRequest,
    prepared: PreparedRequest,
    prompt: int,
    scores: list[Logprobs],
    served: Served,
) -> _Opening:
    packed, given = prepared.generations[prompt].prompt, _prompts(body)[prompt]
    scored = prepared.generations[prompt].sampling.prompt_logprobs
    lane = served.body_lanes.of(len(packed) * (1 + (scored or 0)))
    work = partial(_opening, body, given, packed, scores, served.tokenizer)
    return await lane.run(work, may_refuse=False)  # the request is running by now


def _opening(
    body: CompletionRequest, given: Any, packed: bytes, scores: list[Logprobs], tokenizer: Tokenizer
) -> _Opening:
    opening, tokens = _Opening(), unpack(packed).tolist()
    if body.return_token_ids:
        opening.add({"prompt_token_ids": tokens})
    if (most := body.prompt_logprobs) is not None:
        opening.add({"prompt_logprobs": prompt_logprobs.encoded(packed, scores, most, tokenizer)})
    if not body.echo:
        return opening
    whole = isinstance(given, str) and body.truncate_prompt_tokens is None
    text = given if whole else tokenizer.decode(tokens)
    opening.add({"text": text})
    opening.length = len(text)
    if body.logprobs is not None:
        scorer = _Writer(body, tokenizer)
        # Control tokens show in the echo, but not one that the tokenizer put in front.
        unseen = not text.startswith(tokenizer.decode(tokens[:1]))
        scorer.offsets = Detokenizer(tokenizer, frozenset(tokens[:unseen]) & tokenizer.special_ids)
        aligned = [None, *scores]
        for start in range(0, len(tokens), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            opening.add({"logprobs": scorer.logprobs(tokens[part], aligned[part])})
    return opening
