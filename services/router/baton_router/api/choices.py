"""What OpenAI's two completion routes share: a reply made of choices, whole or in chunks."""

import secrets
import time
from typing import Any, ClassVar

from baton_router.api.body import Count, Fields, Positive
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, Pieces, data_event, encode
from baton_router.api.formats import FormatBody, ResponseFormat
from baton_router.api.options import ApiOptions
from baton_router.api.run import Run
from baton_router.text.grammar import ContentFormat
from baton_router.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(Fields, kw_only=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class ChoicesBody(FormatBody, kw_only=True):
    NEUTRAL: ClassVar[dict[str, list[Any]]] = FormatBody.NEUTRAL | {
        "logprob_token_ids": [[]],
        "return_token_offsets": [False],
        "return_weight_versions": [False],
        "routed_experts_prompt_start": [0],
    }

    n: Positive = 1
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def content_format(self, options: ApiOptions) -> tuple[ContentFormat | None, str]:
        own = self.response_format.content_format() if self.response_format else None
        return self.requested_format(own, "response_format", options)


class Envelope:
    """Everything around the choices. In a stream it is encoded once, not once per token."""

    def __init__(self, body: ChoicesBody, run: Run, exchange: Exchange, prefix: str, kind: str):
        self._run = run
        self._exchange = exchange
        self._fields = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }
        options = body.stream_options or StreamOptions()
        self._last_usage = bool(options.include_usage)
        self._running_usage = self._last_usage and options.continuous_usage_stats
        self._head = b"data: " + encode(self._fields)[:-1] + b',"choices":['
        self._tail = b'],"usage":null}\n\n' if self._last_usage else b"]}\n\n"
        self._kept = 0
        self.completion_tokens: int | None = None  # in place of the run's own count

    async def open_stream(self) -> None:
        await self._exchange.open_stream(
            lambda error: data_event(error.openai()) + b"data: [DONE]\n\n"
        )

    def chunk(self, choice: dict[str, Any], **extra: Any) -> bytes:
        if self._running_usage:
            extra["usage"] = self._usage()
        if extra:
            return data_event(self._fields | {"choices": [choice]} | extra)
        return self._head + encode(choice) + self._tail

    async def write_chunk(self, choice: Pieces) -> None:
        """For a choice that is too large to encode at once."""
        usage = self._usage() if self._running_usage else None
        tail = b'],"usage":%b}\n\n' % encode(usage) if usage else self._tail
        await self._exchange.write_pieces([self._head, *choice, tail])

    async def end_stream(self) -> None:
        last = data_event(self._fields | {"choices": [], "usage": self._usage()})
        await self._exchange.write(self._last_usage * last + b"data: [DONE]\n\n", last=True)

    def keep(self, size: int, options: ApiOptions) -> None:
        """Count bytes of a reply that is not streamed, which stay in memory until it is whole."""
        self._kept += size
        if self._kept > options.max_reply_bytes:
            problem = f"the reply grew past {options.max_reply_bytes} bytes (--max-reply-bytes)"
            raise ApiError("stream", f"{problem}: set it to true, or ask for less.")
        self._exchange.hold(size)

    async def reply(self, choices: list[Pieces], **extra: Any) -> None:
        listed = [piece for choice in choices for piece in (b",", *choice)][1:]
        head = self._head.removeprefix(b"data: ")
        tail = b"]," + encode({"usage": self._usage()} | extra)[1:]
        await self._exchange.reply_encoded([head, *listed, tail])

    def _usage(self) -> dict[str, Any]:
        run = self._run
        made = run.completion_tokens if self.completion_tokens is None else self.completion_tokens
        return {
            "prompt_tokens": run.prompt_tokens,
            "completion_tokens": made,
            "total_tokens": run.prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": run.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
        }


def token_label(token: int, tokenizer: Tokenizer, body: ChoicesBody) -> str:
    if body.return_tokens_as_token_ids:
        return f"token_id:{token}"
    return tokenizer.spell(token).decode(errors="replace")


def finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
