"""The one chat request that the three chat routes are translated to, and its checks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol, TypeVar

from msgspec.structs import replace

from baton.protocol.messages import ThinkingBudget
from baton.protocol.tokens import pack
from baton_router.api import prompt_logprobs
from baton_router.api.body import check_limit
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, encode
from baton_router.api.formats import check_schema
from baton_router.api.grammars import GrammarSpec, enforce
from baton_router.api.images import Downloads, prepare_with_images
from baton_router.api.options import ApiOptions
from baton_router.api.rendering import render, without_oldest
from baton_router.api.run import PreparedRequest, tenancy
from baton_router.api.sampling import SamplingBody, sampling
from baton_router.api.served import Served
from baton_router.api.thinking import can_limit, cannot_limit, thinking_budget
from baton_router.api.toolbox import Toolbox
from baton_router.api.truncation import MOST_TOKENS, kept_tokens, truncated
from baton_router.generation import Generation
from baton_router.text.calls import Functions
from baton_router.text.chat import Chat
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.parser import Syntax
from baton_router.text.prompt import Prompt

ToolMode = Literal["auto", "none", "required"]
Verbosity = Literal["low", "medium", "high"]

_REPLY_SHARE = 8  # a chat that is cut leaves one part in this many to a reply of no set length


@dataclass(frozen=True)
class Params:
    """What a route calls its fields, for errors."""

    messages: str = "messages"
    max_tokens: str = "max_tokens"
    content_format: str = "response_format"
    verbosity: str = "verbosity"


@dataclass
class ToolChoice:
    mode: ToolMode = "auto"
    only: list[str] | None = None  # the functions that may be called, if not all
    parallel: bool = True


@dataclass
class ChatSpec:
    chat: Chat
    tools: Toolbox
    body: SamplingBody
    stops: list[str]
    max_tokens: int | None
    tool_choice: ToolChoice
    content_format: ContentFormat | None
    params: Params = field(default_factory=Params)
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    verbosity: Verbosity | None = None
    budget_tokens: int | None = None  # of reasoning, as Anthropic's API asks for it
    drop_oldest: bool = False  # messages, if the chat is too long
    fit_reply: bool = False  # lower max_tokens to what the context leaves, and do not refuse it


class ChatBody(Protocol):
    def to_spec(self, options: ApiOptions) -> ChatSpec: ...


C = TypeVar("C", bound=ChatBody)


async def prepare_chat(
    read: Callable[[], C], served: Served, exchange: Exchange
) -> tuple[C, PreparedRequest]:
    def work(downloads: Downloads) -> tuple[C, PreparedRequest, list[GrammarSpec]]:
        body = read()
        return body, *_prepare(body.to_spec(served.options), served, downloads, exchange)

    served.check_room(exchange)
    body, prepared, grammars = await prepare_with_images(work, served, exchange)
    return body, await enforce(prepared, grammars, served, exchange)


def _prepare(
    spec: ChatSpec, served: Served, downloads: Downloads, exchange: Exchange
) -> tuple[PreparedRequest, list[GrammarSpec]]:
    options, body, params, choice = served.options, spec.body, spec.params, spec.tool_choice
    check_limit("n", spec.n, "choices", options.max_choices, "--max-choices")
    logprobs = spec.logprobs or 0
    check_limit("top_logprobs", logprobs, "alternatives", options.max_logprobs, "--max-logprobs")
    functions = _callable(spec, served)
    strict = frozenset(name for name in functions if spec.tools.functions[name].get("strict"))
    enforced = bool(spec.content_format or strict or choice.only or choice.mode == "required")
    if enforced and spec.chat.continue_last:
        problem = "a format or a call cannot be enforced on a message that is continued."
        raise ApiError(params.messages, problem)
    content = spec.content_format
    format_size = check_schema(params.content_format, content.value, options) if content else 0

    served.ignored.note(exchange, [f"tools.{kind}" for kind in spec.tools.left_out])
    prompt = _prompt(spec, served, downloads, exchange)
    assert served.prompter
    length, asked = len(prompt.tokens), spec.max_tokens
    if asked and spec.fit_reply:
        asked = min(asked, served.max_model_len - length)
    max_tokens = served.reply_length(length, asked, params.messages, params.max_tokens)

    added = served.tokenizer.added
    calls = served.prompter.template.calls
    syntax = Syntax(prompt.reasoning, calls, functions, choice.parallel, enforced)
    grammars = []
    if content:
        alone = partial(build, added, None if functions else syntax, content)
        grammars.append(GrammarSpec(params.content_format, format_size, alone))
    if enforced and functions:
        whole = partial(build, added, syntax, content, choice.mode == "required", strict)
        grammars.append(GrammarSpec("tools", format_size + len(encode(functions)), whole))
    if spec.chat.tools and choice.mode == "none" and calls.tokens[0] in added:
        # The tools stay in the prompt, for the cache's sake, so the model may still try one.
        body = replace(body, logit_bias={added[calls.tokens[0]]: -100.0} | body.logit_bias)

    scores = spec.logprobs, spec.prompt_logprobs
    chosen = sampling(body, served.source, served.tokenizer, max_tokens, enforced, *scores)
    if (budget := _budget(spec, prompt, served, exchange)) and budget.tokens < max_tokens:
        chosen = replace(chosen, thinking_budget=budget)
    salt, claim = tenancy(body, exchange)
    tokens, adapter = pack(prompt.tokens), served.adapter(body.model, exchange)
    generation = Generation(
        exchange.id,
        tokens,
        chosen,
        spec.n,
        salt,
        prompt.hints,
        prompt.images,
        claim=claim,
        adapter=adapter,
    )
    plain = syntax.reasoning == "closed" and not functions
    parsed = None if plain else syntax
    stops = [] if choice.mode == "required" else spec.stops  # one could only break the call
    return PreparedRequest([generation], body, stops, parsed, spec.tools), grammars


def _prompt(spec: ChatSpec, served: Served, downloads: Downloads, exchange: Exchange) -> Prompt:
    chat, param, limit = spec.chat, spec.params.messages, served.max_model_len
    if spec.verbosity and served.prompter and served.prompter.template.takes_verbosity:
        chat.variables = {"verbosity": spec.verbosity} | chat.variables
    elif spec.verbosity in ("low", "high"):
        served.ignored.note(exchange, [spec.params.verbosity])

    asked = None if spec.fit_reply else spec.max_tokens
    room = limit - (asked or limit // _REPLY_SHARE)
    if spec.drop_oldest:
        chat = without_oldest(chat, served, downloads, param, room)
    most = limit if spec.body.truncate_prompt_tokens is None else MOST_TOKENS
    prompt = render(chat, served, downloads, param, most, with_hints=True)
    prompt = truncated(prompt, kept_tokens(len(prompt.tokens), spec.body, room))

    if (scored := spec.prompt_logprobs) is not None:
        if prompt.images:
            raise ApiError("prompt_logprobs", "a prompt with images cannot be scored.")
        prompt_logprobs.check_size("prompt_logprobs", len(prompt.tokens), scored, served.options)
    return prompt


def _budget(
    spec: ChatSpec, prompt: Prompt, served: Served, exchange: Exchange
) -> ThinkingBudget | None:
    own = spec.body.thinking_token_budget
    if (tokens := own if own >= 0 else spec.budget_tokens) is None:
        return None
    if can_limit(served.tokenizer):
        return thinking_budget(tokens, prompt.tokens, spec.chat.continue_last, served.tokenizer)
    if prompt.reasoning != "closed":
        if own >= 0:
            raise cannot_limit()
        served.ignored.note(exchange, ["thinking.budget_tokens"])  # agents send it unasked
    return None


def _callable(spec: ChatSpec, served: Served) -> Functions:
    choice = spec.tool_choice
    names = spec.tools.functions if choice.only is None else choice.only
    functions = {name: spec.tools.functions[name].get("parameters", {}) for name in names}
    if choice.mode == "required" and not functions:
        raise ApiError("tool_choice", "a call is required, but there are no tools.")
    if choice.mode == "auto" and functions and not served.options.enable_auto_tool_choice:
        raise ApiError("tool_choice", "`auto` is turned off (--no-enable-auto-tool-choice).")
    return {} if choice.mode == "none" else functions
