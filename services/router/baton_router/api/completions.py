"""POST /v1/completions."""

from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from baton.protocol.messages import Logprobs
from baton.protocol.tokens import count, pack, unpack
from baton_router.api.body import Count, Token, check_limit
from baton_router.api.choices import ChoicesBody, Envelope, finite, token_label
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.formats import check_schema, requested_format, tried
from baton_router.api.run import ChoiceOutput, PreparedRequest, Run, running
from baton_router.api.sampling import check_tokens, sampling, stop_strings
from baton_router.api.served import Served
from baton_router.generation import Generation
from baton_router.text.detokenizer import Detokenizer
from baton_router.text.grammar import build
from baton_router.text.tokenizer import Tokenizer, TooManyTokens

_DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API


class CompletionRequest(ChoicesBody, kw_only=True):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = ChoicesBody.NEUTRAL | {"suffix": [""]}

    prompt: str | list[Token | str | list[Token]]
    max_tokens: Count | None = None
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True


async def complete(served: Served, exchange: Exchange) -> None:
    body = served.read(exchange, CompletionRequest)
    work = partial(_prepared, body, served, exchange.id)
    formatted = bool(body.response_format or body.structured_outputs)
    if _is_one_list_of_tokens(body.prompt) and not formatted:
        prepared = work()  # a thread would not help: this takes the GIL throughout, and briefly
    else:
        prepared = await served.prepare(exchange, work, slow=formatted)

    async with running(prepared, served, exchange) as run:
        envelope = Envelope(body, run, exchange, "cmpl", "text_completion")
        if body.max_tokens == 0:
            envelope.completion_tokens = 0
        build_writers = partial(_writers, body, prepared, run, served.tokenizer)
        writers = await served.prepare(exchange, build_writers) if body.echo else build_writers()
        if body.stream:
            await envelope.open_stream()
            async for output in run.outputs:
                await exchange.write(envelope.chunk(writers[output.index].choice(output)))
            await envelope.end_stream()
            return
        parts: list[list[Any]] = [[] for _ in writers]
        async for output in run.outputs:
            parts[output.index].append(writers[output.index].choice(output))
        await envelope.reply([_joined(chunks) for chunks in parts])


def _prepared(body: CompletionRequest, served: Served, request_id: str) -> PreparedRequest:
    options = served.options
    if body.max_tokens == 0 and not body.echo:
        raise ApiError("max_tokens", "it must be at least 1, unless `echo` is set.")
    logprobs = body.logprobs or 0
    check_limit("logprobs", logprobs, "alternatives", options.max_logprobs, "--max-logprobs")
    stops = stop_strings(body.stop, options)
    answer, param = requested_format(body.response_format, body.structured_outputs)
    grammar = None
    if answer:
        check_schema(param, answer.value, options)
        grammar = tried(param, partial(build, served.tokenizer.added, None, answer))

    prompts = _prompts(body)
    choices_param = "n" if body.n > 1 else "prompt"
    check_limit(
        choices_param, len(prompts) * body.n, "choices", options.max_choices, "--max-choices"
    )
    generations = []
    for prompt in prompts:
        tokens = _tokens(prompt, body, served)
        # A worker always samples one token, which a request for none does not get to see.
        asked = None if body.max_tokens is None else max(body.max_tokens, 1)
        max_tokens = served.reply_length(count(tokens), asked, "prompt", "max_tokens")
        if asked is None:
            max_tokens = min(max_tokens, max(_DEFAULT_MAX_TOKENS, body.min_tokens))
        scored = body.logprobs if body.echo else None
        chosen = sampling(body, served.source, max_tokens, grammar, body.logprobs, scored)
        generations.append(Generation(request_id, tokens, chosen, body.n, body.cache_salt))
    return PreparedRequest(generations, body, stops)


def _is_one_list_of_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))


def _prompts(body: CompletionRequest) -> list[Any]:
    single = isinstance(body.prompt, str) or _is_one_list_of_tokens(body.prompt)
    return [body.prompt] if single else cast(list[Any], body.prompt)


def _tokens(prompt: Any, body: CompletionRequest, served: Served) -> bytes:
    try:
        if isinstance(prompt, str):
            prompt = served.tokenizer.encode(prompt, body.add_special_tokens, served.max_model_len)
        tokens = pack(prompt)
    except TooManyTokens:
        raise served.too_long("prompt") from None
    except TypeError:
        raise ApiError("prompt", "a list cannot mix token ids with prompts.") from None
    check_tokens("prompt", int(np.frombuffer(tokens, np.int32).max(initial=0)), served.source)
    return tokens


class _Writer:
    """Writes the chunks of one choice. The first one also has what is told of the prompt."""

    def __init__(self, body: CompletionRequest, tokenizer: Tokenizer) -> None:
        self._body = body
        self._tokenizer = tokenizer
        hidden = tokenizer.special_ids if body.skip_special_tokens else frozenset()
        self.offsets = Detokenizer(tokenizer, hidden)
        self.opening: dict[str, Any] | None = None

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
        if self.opening:
            choice, self.opening = _joined([self.opening, choice]), None
        return choice

    def logprobs(self, tokens: list[int], scores: list[Any]) -> dict[str, list[Any]]:
        label = partial(token_label, tokenizer=self._tokenizer, body=self._body)
        offsets = []
        for token in tokens:
            offsets.append(self.offsets.length)
            self.offsets.feed(token)

        def top(token: int, score: Logprobs) -> dict[str, float]:
            ranked = [
                *zip(score.top_tokens, score.top_logprobs, strict=True),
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


def _writers(
    body: CompletionRequest, prepared: PreparedRequest, run: Run, tokenizer: Tokenizer
) -> list[_Writer]:
    writers = []
    for given, generation, reply in zip(
        _prompts(body), prepared.generations, run.replies, strict=True
    ):
        own = [_Writer(body, tokenizer) for _ in range(body.n)]
        opening: dict[str, Any] = {}
        if body.return_token_ids:
            opening["prompt_token_ids"] = unpack(generation.prompt).tolist()
        if body.echo:
            opening["text"] = given if isinstance(given, str) else tokenizer.decode(given)
            if body.logprobs is not None:
                scorer = _Writer(body, tokenizer)
                # Control tokens show in the echo, but not one that the tokenizer put in front.
                tokens = unpack(generation.prompt).tolist()
                unseen = not opening["text"].startswith(tokenizer.decode(tokens[:1]))
                added = frozenset(tokens[:unseen]) & tokenizer.special_ids
                scorer.offsets = Detokenizer(tokenizer, added)
                opening["logprobs"] = scorer.logprobs(
                    tokens, [None, *(reply.prompt_logprobs or [])]
                )
        for writer in own:
            writer.opening = opening
            writer.offsets.length = len(opening.get("text", ""))
        writers += own
    return writers


def _joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    whole = chunks[0] | chunks[-1]
    whole["text"] = "".join(chunk.get("text", "") for chunk in chunks)
    if "token_ids" in whole:
        whole["token_ids"] = [token for chunk in chunks for token in chunk.get("token_ids", [])]
    if whole["logprobs"]:
        tables = [chunk["logprobs"] for chunk in chunks if "logprobs" in chunk]
        whole["logprobs"] = {key: [x for table in tables for x in table[key]] for key in tables[0]}
    return whole
