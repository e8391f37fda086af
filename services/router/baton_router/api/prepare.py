"""The one chat request that the three chat routes are translated to, and its checks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from msgspec.structs import replace

from baton.protocol.tokens import pack
from baton_router.api.arguments import check_depth
from baton_router.api.body import check_limit
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, encode
from baton_router.api.formats import check_schema
from baton_router.api.grammars import GrammarSpec, enforce
from baton_router.api.images import Downloads, load_images, place_images, prepare_with_images
from baton_router.api.options import ApiOptions
from baton_router.api.run import PreparedRequest
from baton_router.api.sampling import SamplingBody, sampling
from baton_router.api.served import Served
from baton_router.api.toolbox import Toolbox
from baton_router.generation import Generation
from baton_router.text.calls import Functions
from baton_router.text.chat import Chat, ImagePart
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.injected import cacheable
from baton_router.text.parser import Syntax
from baton_router.text.prompt import Prompt
from baton_router.text.template import TemplateRefusal
from baton_router.text.tokenizer import TooManyTokens

ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Params:
    """What a route calls its fields, for errors."""

    messages: str = "messages"
    max_tokens: str = "max_tokens"
    content_format: str = "response_format"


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
    fit_reply: bool = False  # lower max_tokens to what the context leaves, and do not refuse it


class ChatBody(Protocol):
    def to_spec(self, options: ApiOptions) -> ChatSpec: ...


C = TypeVar("C", bound=ChatBody)


def thinking_variables(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    if effort is None:
        return given
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} | given


def render(
    chat: Chat, served: Served, downloads: Downloads, param: str, limit: int, with_hints: bool
) -> Prompt:
    options, prompter = served.options, served.prompter
    if prompter is None:
        problem = "the model has no chat template. Use /v1/completions, or set --chat-template."
        raise ApiError(param, problem)
    if not chat.turns:
        raise ApiError(param, "there must be at least one message.")
    check_limit(param, len(chat.turns), "messages", options.max_messages, "--max-messages")
    check_depth("chat_template_kwargs", chat.variables)
    if taken := sorted(prompter.template.reserved & chat.variables.keys()):
        raise ApiError(f"chat_template_kwargs.{taken[0]}", "this name is reserved.")
    chat.variables = options.default_chat_template_kwargs | chat.variables
    for turn in chat.turns:
        shown = [part for part in turn.parts if isinstance(part, ImagePart)]
        if shown and turn.role not in ("user", "tool"):
            raise ApiError(shown[0].param, "only a user or a tool can show an image.")
    images = load_images(chat.images, served, downloads)
    chat = dataclasses.replace(chat, turns=cacheable(chat.turns, prompter.template))
    try:
        prompt = prompter.prompt(
            chat, limit - sum(image.length - 1 for image in images), with_hints
        )
    except TemplateRefusal as refusal:
        raise ApiError(param, f"the model's chat template refuses this chat: {refusal}") from None
    except TooManyTokens:
        raise served.too_long(param) from None
    if images and served.source.images:
        return place_images(prompt, images, served.source.images.token, param)
    return prompt


async def prepare_chat(
    read: Callable[[], C], served: Served, exchange: Exchange
) -> tuple[C, PreparedRequest]:
    def work(downloads: Downloads) -> tuple[C, PreparedRequest, list[GrammarSpec]]:
        body = read()
        return body, *_prepare(body.to_spec(served.options), served, downloads, exchange.id)

    served.check_room()
    body, prepared, grammars = await prepare_with_images(work, served, exchange)
    return body, await enforce(prepared, grammars, served, exchange)


def _prepare(
    spec: ChatSpec, served: Served, downloads: Downloads, request_id: str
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

    limit = served.max_model_len
    prompt = render(spec.chat, served, downloads, params.messages, limit, with_hints=True)
    assert served.prompter
    length, asked = len(prompt.tokens), spec.max_tokens
    if asked and spec.fit_reply:
        asked = min(asked, limit - length)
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
    if spec.chat.tools and choice.mode == "none" and syntax.calls.opener in added:
        # The tools stay in the prompt, for the cache's sake, so the model may still try one.
        body = replace(body, logit_bias={added[syntax.calls.opener]: -100.0} | body.logit_bias)

    chosen = sampling(body, served.source, max_tokens, enforced, spec.logprobs)
    tokens = pack(prompt.tokens)
    generation = Generation(
        request_id, tokens, chosen, spec.n, body.cache_salt, prompt.hints, prompt.images
    )
    plain = syntax.reasoning == "closed" and not functions
    parsed = None if plain else syntax
    stops = [] if choice.mode == "required" else spec.stops  # one could only break the call
    return PreparedRequest([generation], body, stops, parsed, spec.tools), grammars


def _callable(spec: ChatSpec, served: Served) -> Functions:
    choice = spec.tool_choice
    names = spec.tools.functions if choice.only is None else choice.only
    functions = {name: spec.tools.functions[name].get("parameters", {}) for name in names}
    if choice.mode == "required" and not functions:
        raise ApiError("tool_choice", "a call is required, but there are no tools.")
    if choice.mode == "auto" and functions and not served.options.enable_auto_tool_choice:
        raise ApiError("tool_choice", "`auto` is turned off (--no-enable-auto-tool-choice).")
    return {} if choice.mode == "none" else functions
