"""The real HTTP server in front of a backend that says what a test tells it to."""

import asyncio
import contextlib
import math
import socket
import threading
import time

import anthropic
import httpx
import openai
import uvicorn

from baton.loading.source import resolve
from baton.options import ModelOptions
from baton.protocol.messages import Logprobs
from baton.protocol.tokens import unpack
from baton_router.api.accounts import Accounts
from baton_router.api.app import create_app
from baton_router.api.catalog import Catalog
from baton_router.api.options import ApiOptions
from baton_router.api.served import Served
from baton_router.generation import Delta
from baton_router.stores.memory import MemoryStore
from baton_router.text.tokenizer import Tokenizer
from tests.support.checkpoints import END_OF_TURN
from tests.support.servers import wait_until

_OWN_STORE = object()


def scored(token):
    """Logprobs from which a test can tell the token that they belong to."""
    return Logprobs(-token / 1000, [1000, 1001], [-0.001, float("-inf")])


class ScriptedReply:
    decode_id, prefill_id, cached_tokens = "decode-1", "prefill-1", 1
    fingerprint = frozenset({("revision", "a")})

    def __init__(self, generations, backend):
        self.generations, self.backend = generations, backend
        self.stopped, self.closed, self.sent = set(), False, 0
        self.prompt_logprobs = {
            number: list(map(scored, unpack(generation.prompt)[1:]))
            for number, generation in enumerate(generations)
            if generation.sampling.prompt_logprobs is not None
        }

    async def __aiter__(self):
        backend, sampling = self.backend, self.generations[0].sampling
        tokens = backend.tokens[: sampling.max_tokens]
        progress, done = self.generations[0].progress, 0
        for delta in progress.deltas if progress else ():
            done += len(delta.tokens)
            yield delta
        for start in range(done, len(tokens), backend.tokens_per_delta):
            while start >= backend.pause_at:
                await asyncio.sleep(0.01)
            part = tokens[start : start + backend.tokens_per_delta]
            finish = None
            if start + len(part) == len(tokens):
                if backend.fail_at_end:
                    raise backend.fail_at_end
                finish = "stop" if part[-1] in sampling.stop_tokens else "length"
            for choice in range(len(self.generations) * self.generations[0].n):
                if choice not in self.stopped:
                    logprobs = None if sampling.logprobs is None else list(map(scored, part))
                    self.sent += 1
                    yield Delta(choice, part, logprobs, finish)
            await asyncio.sleep(0)

    def stop(self, choice):
        self.stopped.add(choice)

    def close(self):
        self.closed = True


class ScriptedBackend:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.ready, self.max_model_len = True, None
        self.replies, self.waiting = [], 0
        self.tokens_per_delta, self.fail_at_end = 1, None
        self.no_room, self.pause_at = None, math.inf
        self.ignored_fields, self.named_adapters = 0, {}
        self.before_start = None  # a coroutine function of the generation
        self.say("Hello")

    def say(self, text):
        self.tokens = [*self.tokenizer.encode(text), END_OF_TURN]

    @property
    def generation(self):
        return self.replies[-1].generations[0]

    @property
    def prompt(self):
        return self.tokenizer.decode(unpack(self.generation.prompt).tolist())

    def check_room(self, preparing, claim):
        if self.no_room:
            raise self.no_room

    def count_ignored_field(self):
        self.ignored_fields += 1

    async def start(self, *generations, record):
        self.waiting += 1
        try:
            if self.before_start:
                await self.before_start(generations[0])
        finally:
            self.waiting -= 1
        record.started_at = record.first_token_at = time.monotonic()
        record.cached_tokens = ScriptedReply.cached_tokens
        self.replies.append(ScriptedReply(generations, self))
        return self.replies[-1]


class Api:
    def __init__(self, url, backend, accounts=None):
        self.url, self.backend, self.accounts = url, backend, accounts
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60)
        self.openai = openai_client(url)
        # The SDK's type for a chunk of this route allows no null finish_reason.
        self.completions = openai_client(url, strict=False).completions
        self.anthropic = anthropic_client(url)

    def metric(self, name, **labels):
        """The sum of the series with these labels, of those that come from requests' records."""
        samples = (each for family in self.accounts.usage.collect() for each in family.samples)
        named = (each for each in samples if each.name == f"baton_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())


def openai_client(url, key="none", strict=True):
    """When `strict`, it raises on a reply that does not fit the SDK's own types."""
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=strict
    )


def anthropic_client(url, key="none"):
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )


@contextlib.contextmanager
def scripted_api(folder, extend=None, store=_OWN_STORE, redis=None, others=(), **options):
    """`others` are further models, after the one named `m`."""
    store = MemoryStore(2**26, 600) if store is _OWN_STORE else store
    backend = ScriptedBackend(Tokenizer(folder))
    source = resolve(ModelOptions(model=str(folder)), weights=False)
    options = ApiOptions(served_model_name=("m", "org/alias"), **options)
    catalog = Catalog([Served(source, options, backend), *others])
    app = create_app(catalog, store, accounts := Accounts(catalog, redis))
    if extend:
        extend(app)
    config = uvicorn.Config(app, log_config=None, proxy_headers=False, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Api(f"http://127.0.0.1:{listener.getsockname()[1]}", backend, accounts)
        finally:
            server.should_exit = True
            thread.join()
