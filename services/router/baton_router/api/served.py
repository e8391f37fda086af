"""What every route needs: the model's text side, the limits, and the way to the fleet."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton.loading.source import ModelSource
from baton_router.api.body import B, decode
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.options import ApiOptions
from baton_router.generation import Backend
from baton_router.text.prompt import Prompter
from baton_router.text.template import ChatTemplate, find_source
from baton_router.text.tokenizer import Tokenizer

T = TypeVar("T")

# A request up to this size is prepared in about a millisecond, with no wait for a thread.
_SMALL_BYTES = 2048


class Served:
    def __init__(self, source: ModelSource, options: ApiOptions, backend: Backend) -> None:
        self.source = source
        self.options = options
        self.backend = backend
        self.names = options.served_model_name or (str(source.folder),)
        self.created = int(time.time())
        self.tokenizer = Tokenizer(source.folder)
        self.prompter: Prompter | None = None
        if text := find_source(self.tokenizer, options.chat_template):
            formats = options.tool_call_parser, options.reasoning_parser
            self.prompter = Prompter(self.tokenizer, ChatTemplate(self.tokenizer, text, *formats))
        self._threads = ThreadPoolExecutor(8, "prepare")

    @property
    def max_model_len(self) -> int:
        own = self.source.max_model_len
        return min(own, self.backend.max_model_len or own)

    def read(self, exchange: Exchange, kind: type[B]) -> B:
        body = decode(exchange.body, kind)
        body.model = self.named(body.model or self.names[0])
        return body

    def named(self, name: str) -> str:
        if name not in self.names:
            problem = f"`{name[:200]}` is not served here. Use `{self.names[0]}`."
            raise ApiError("model", problem, 404, "model_not_found")
        return name

    async def prepare(self, exchange: Exchange, work: Callable[[], T], slow: bool = False) -> T:
        """Do work that grows with the request where it stalls no stream."""
        if not slow and len(exchange.body) <= _SMALL_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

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
