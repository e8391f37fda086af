"""Where the HTTP API meets the fleet: tokens in, tokens out. Neither side knows the other."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from baton.protocol.images import Image
from baton.protocol.messages import Finish, Logprobs, Sampling


@dataclass(frozen=True, slots=True)
class Generation:
    """`n` replies to one prompt."""

    request_id: str  # for logs; clients may repeat it
    prompt: bytes  # packed token ids
    sampling: Sampling
    n: int = 1
    salt: str = ""
    hints: tuple[int, ...] = ()  # positions where the chat template will branch
    images: tuple[Image, ...] = ()


@dataclass(slots=True)
class Delta:
    """The next tokens of one choice: in order, and each exactly once."""

    choice: int
    tokens: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None


class GenerationError(Exception):
    """A generation that cannot start or go on, with the HTTP status that says why."""

    def __init__(self, status: int, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


class Reply(Protocol):
    """A generation that has produced its first token."""

    decode_id: str
    prefill_id: str | None  # None without a handoff
    cached_tokens: int
    prompt_logprobs: list[Logprobs] | None  # from the prompt's second token on

    def __aiter__(self) -> AsyncIterator[Delta]:
        """Ends when every choice has finished or been stopped. May raise GenerationError."""

    def stop(self, choice: int) -> None:
        """End one choice, as at a stop string. It yields nothing more."""

    def close(self) -> None:
        """Free whatever still runs. Always call it; a second call does nothing."""


class Backend(Protocol):
    @property
    def ready(self) -> bool:
        """Whether a request sent now could be served."""

    @property
    def max_model_len(self) -> int | None:
        """The longest sequence that the workers take, or None before any is known."""

    async def start(self, generation: Generation) -> Reply:
        """Wait for the first token, or raise GenerationError. Cancelling it frees everything."""
