"""Streams one reply from an OpenAI-compatible server, and notes when its tokens come."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from baton.errors import SetupError
from baton_loadtest.record import Record

KEEP_ALIVE_S = 2  # uvicorn drops an idle connection at 5 s, perhaps just as it is used again
MODELS_TIMEOUT_S = 30
MAX_ERROR_CHARACTERS = 200
_BROKEN_OFF = ("abort", "error")
_TIMING = b": server-timing "
_PHASE = re.compile(rb"(\w+);dur=(\d{1,12}(?:\.\d+)?)")


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass(slots=True)
class Reply:
    """What a conversation sends back in its next turn."""

    text: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)


class _StreamError(Exception):
    pass


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    base: str  # ends with /v1
    model: str

    async def ask(self, body: dict[str, Any], record: Record) -> Reply:
        """Fills in `record`. A failure becomes its `error`."""
        url = self.base + ("/chat/completions" if "messages" in body else "/completions")
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        data, reply = msgspec.json.encode(streamed | body), Reply()
        record.sent = perf_counter()
        try:
            async with self.http.post(url, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise _StreamError(await _refusal(response))
                await _follow(response, record, reply)
            if body.get("ignore_eos") and not record.counted_chunks:
                _check_length(record, body["max_tokens"])
        except _StreamError as error:
            record.error = str(error)
        except TimeoutError:
            record.error = "no complete reply within --timeout"
        except (aiohttp.ClientError, HttpProcessingError) as error:
            record.error = f"the connection failed: {type(error).__name__}"
        record.ended = perf_counter()
        return reply


@asynccontextmanager
async def connect(
    url: str, model: str | None, api_key: str | None, timeout_s: float
) -> AsyncIterator[Client]:
    """Without `model`, it asks the server for its first."""
    base = _base_of(url)
    headers = {"content-type": "application/json", "x-baton-timing": "1"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        headers=headers,
        read_bufsize=1 << 22,  # a line may hold all of a prompt's token ids
    ) as http:
        yield Client(http, base, model or await _first_model(http, base))


def _base_of(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SetupError(f"{url} is not a server's URL, such as http://127.0.0.1:8000.")
    if parts.username:
        raise SetupError("A URL goes into reports, so it may hold no password: use --api-key.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}/v1"


async def _first_model(http: aiohttp.ClientSession, base: str) -> str:
    url, timeout = f"{base}/models", aiohttp.ClientTimeout(MODELS_TIMEOUT_S)
    try:
        async with http.get(url, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                mend = "--api-key" if response.status in (401, 403) else "the URL, or give --model"
                raise SetupError(f"{url} answers {await _refusal(response)}. Check {mend}.")
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"Cannot reach {url}: {str(error) or 'no answer'}.") from None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise SetupError(f"{url} lists no model: name one with --model.") from None


async def _follow(response: aiohttp.ClientResponse, record: Record, reply: Reply) -> None:
    if response.content_type != "text/event-stream":
        raise _StreamError(f"the reply is {response.content_type}, not a stream")
    finish = usage = None
    if "x-baton-decode" in response.headers:
        record.handed_off = "x-baton-prefill" in response.headers
    async for line in response.content:
        if line.startswith(_TIMING):
            record.phases = {name.decode(): float(ms) / 1e3 for name, ms in _PHASE.findall(line)}
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        now = perf_counter()
        try:
            event = _decode_event(data)
        except msgspec.DecodeError:
            raise _StreamError("the stream had an event that is no completion chunk") from None
        if event.error:
            raise _StreamError(f"error event: {_message(event.error)}")
        usage = event.usage or usage
        for choice in event.choices or ():
            finish = choice.finish_reason or finish
            if _take(choice, reply):
                record.heard(now)

    if record.first is None:
        raise _StreamError("the stream had no token")
    if finish is None or finish in _BROKEN_OFF:
        raise _StreamError(f"the stream ended early (finish_reason: {finish or 'none'})")
    if usage and usage.completion_tokens:
        record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            record.cached_tokens = usage.prompt_tokens_details.cached_tokens
    else:
        record.output_tokens = len(reply.token_ids) or len(record.gaps) + 1
        record.counted_chunks = not reply.token_ids


def _take(choice: _Choice, reply: Reply) -> bool:
    """Whether the chunk has tokens. One with a role or a finish reason alone does not."""
    delta = choice.delta or _Delta()
    if text := choice.text or delta.content:
        reply.text.append(text)
    reply.token_ids += choice.token_ids or ()
    unshown = delta.reasoning or delta.reasoning_content or delta.refusal or delta.tool_calls
    return bool(text or choice.token_ids or unshown)


def _check_length(record: Record, asked: int) -> None:
    if record.output_tokens < asked:
        raise _StreamError("the reply ended early despite ignore_eos (see --no-extensions)")


async def _refusal(response: aiohttp.ClientResponse) -> str:
    body = await response.text(errors="replace")
    try:
        return f"HTTP {response.status}: {_message(msgspec.json.decode(body))}"
    except msgspec.DecodeError:
        return f"HTTP {response.status}: {_message(body)}"


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(str(error).split())[:MAX_ERROR_CHARACTERS].rstrip(".")
