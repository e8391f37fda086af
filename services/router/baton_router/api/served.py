"""What a route needs of one model: its text side, its limits, and the way to its workers."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from baton.lanes import Lane, Lanes
from baton.loading.architectures import FAMILIES
from baton.loading.source import ModelSource
from baton.protocol.adapters import Adapter
from baton_router.api.body import B, decode
from baton_router.api.defaults import check_variables, choose_sampling
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.ignored import IgnoredFields
from baton_router.api.options import ApiOptions
from baton_router.generation import Backend
from baton_router.tenants.keys_file import MOST_PRIORITY, Tenant
from baton_router.text.prompt import Prompter
from baton_router.text.template import ChatTemplate, find_source
from baton_router.text.tokenizer import Tokenizer

T = TypeVar("T")

# Threads, by the size in bytes above which work goes to them. The largest bodies get one, which
# bounds the memory that they take while they are decoded and tokenized.
_BODY_THREADS = {0: 2, 2**15: 4, 2**21: 1}
_GRAMMAR_THREADS = {0: 2, 2**14: 1}
_FETCH_THREADS = 16
_PEEK_BYTES = 2**16


def not_served(name: str, models: Sequence["Served"], exchange: Exchange) -> ApiError:
    exchange.record.model = ""
    others = [other for each in models for other in each.names_for(exchange.account.tenant)[:1]]
    choices = " or ".join(f"`{other}`" for other in others)
    problem = f"`{name[:200]}` is not served here." + (f" Use {choices}." if others else "")
    return ApiError("model", problem, 404, "model_not_found")


class Served:
    def __init__(self, source: ModelSource, options: ApiOptions, backend: Backend) -> None:
        defaults, self._longest_reply = choose_sampling(source, options)
        self.source = replace(source, sampling_defaults=defaults)
        self.options = options
        self.backend = backend
        self.own_names = options.served_model_name or (str(source.folder),)
        self.name = self.own_names[0]
        self.ignored = IgnoredFields(backend, options.strict_requests)
        self.created = int(time.time())
        self.tokenizer = Tokenizer(source.folder)
        self.prompter: Prompter | None = None
        model_type = FAMILIES[source.architecture].model_type
        if text := find_source(self.tokenizer, options.chat_template, model_type):
            formats = options.tool_call_parser, options.reasoning_parser
            self.prompter = Prompter(self.tokenizer, ChatTemplate(self.tokenizer, text, *formats))
        template = self.prompter.template if self.prompter else None
        check_variables(options.default_chat_template_kwargs, template)
        capacity = options.max_preparing_requests
        self.body_lanes = Lanes("bodies", _BODY_THREADS, capacity)
        self.grammar_lanes = Lanes("schemas", _GRAMMAR_THREADS, capacity)
        self.trial_lanes = Lanes("grammars", _GRAMMAR_THREADS, capacity)
        self.fetch_lane = Lane("downloads", _FETCH_THREADS, capacity)

    @property
    def names(self) -> tuple[str, ...]:
        """The model's own, and then those of its LoRA adapters."""
        return *self.own_names, *self.backend.named_adapters

    @property
    def max_model_len(self) -> int:
        own = self.source.max_model_len
        return min(own, self.backend.max_model_len or own)

    def read(self, exchange: Exchange, kind: type[B]) -> B:
        """Call it inside `prepare`."""
        body, unknown = decode(exchange.body, kind, self.options)
        self.ignored.note(exchange, unknown)
        body.model = body.model or self.name
        if body.model not in self.names:
            raise not_served(body.model, [self], exchange)
        self.check_allowed(body.model, exchange)
        return body

    def adapter(self, name: str | None, exchange: Exchange) -> Adapter | None:
        """The version that a name stands for now. A request keeps it to its end."""
        if name is None or name in self.own_names:
            return None
        if adapter := self.backend.named_adapters.get(name):
            return adapter
        raise not_served(name, [self], exchange)

    def names_for(self, tenant: Tenant) -> list[str]:
        """Any of the model's own names in a tenant's list allows all that is served with it."""
        return [name for name in self.names if tenant.may_use(name, *self.own_names)]

    def check_allowed(self, name: str, exchange: Exchange) -> None:
        exchange.record.model, exchange.record.requested_model = self.name, name
        tenant = exchange.account.tenant
        if not tenant.may_use(name, *self.own_names):
            problem = f"`{tenant.name}` may not use `{name}`. /v1/models lists what it may."
            raise ApiError("model", problem, 403, "model_not_allowed")

    def check_room(self, exchange: Exchange) -> None:
        """Refuse a request that the fleet has no room for, before any work is spent on it.

        The body is not decoded yet. If it seems to name a priority, that may be the best.
        """
        ends = exchange.body[:_PEEK_BYTES], exchange.body[-_PEEK_BYTES:]
        priority = -MOST_PRIORITY if any(b'"priority":' in end for end in ends) else 0
        self.backend.check_room(self.body_lanes.of(0).pending, exchange.account.claim(priority))

    async def prepare(self, exchange: Exchange, work: Callable[[], T]) -> T:
        """Do work that grows with the body where it stalls no stream."""
        return await self.body_lanes.of(len(exchange.body)).run(work)

    def shown_ids(self, tokens: Iterable[int]) -> list[int]:
        """A prompt's ids as clients know them: an image is a run of the model's image token."""
        image = self.source.images.token if self.source.images else 0
        return [token if token >= 0 else image for token in tokens]

    def reply_length(self, prompt: int, asked: int | None, prompt_param: str, param: str) -> int:
        """How many tokens may follow a prompt of this length."""
        limit = self.max_model_len
        if prompt == 0:
            raise ApiError(prompt_param, "the prompt has no tokens.")
        if prompt >= limit:
            raise self.too_long(prompt_param, f"the prompt has {prompt}")
        if asked is None:
            return min(limit - prompt, self.source.sampling_defaults.get("max_tokens", limit))
        asked = min(asked, self._longest_reply or asked)
        if prompt + asked > limit:
            excess = f"you requested {prompt + asked}: {prompt} in the prompt and {asked} to follow"
            raise self.too_long(param, excess)
        return asked

    def too_long(self, param: str, excess: str = "the prompt has more") -> ApiError:
        # Agents and gateways look for OpenAI's wording to know that they should shorten the chat.
        problem = (
            f"This model's maximum context length is {self.max_model_len} tokens, but {excess}."
        )
        return ApiError(param, problem, code="context_length_exceeded")
