"""Where the HTTP API meets the fleet: tokens in, tokens out. Neither side knows the other."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from baton.protocol.adapters import Adapter, namespace
from baton.protocol.images import Image
from baton.protocol.messages import Claim, Finish, Logprobs, Sampling
from baton_router.records.record import RequestRecord


@dataclass(slots=True)
class Delta:
    """The next tokens of one choice: in order, and each exactly once."""

    choice: int  # p * n + k, for the k-th reply to the p-th generation
    tokens: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None


@dataclass(frozen=True, slots=True)
class Progress:
    """How far another router got. The reply gives `deltas` again, and goes on from there."""

    deltas: Sequence[Delta] = ()
    fingerprint: frozenset[tuple[str, str]] | None = None
    cached_tokens: int = 0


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
    progress: Progress | None = None  # for one choice that was admitted earlier: it is never shed
    claim: Claim = field(default_factory=Claim)
    adapter: Adapter | None = None

    @property
    def digest(self) -> str:
        return self.adapter.digest if self.adapter else ""

    @property
    def namespace(self) -> str:
        """The salt that workers and their caches know it by."""
        return namespace(self.digest, self.salt)


class GenerationError(Exception):
    """A generation that cannot start or go on, with the HTTP status that says why."""

    def __init__(self, status: int, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


class ShuttingDown(GenerationError):
    """The router's drain is over. Another router could go on with the generation."""

    def __init__(self) -> None:
        super().__init__(503, "The server is shutting down.", 1)


class Reply(Protocol):
    """The generations of one request, of which the first has produced a token."""

    decode_id: str
    prefill_id: str | None  # None without a handoff
    cached_tokens: int  # of the prompts that have begun
    # By generation, from the prompt's second token on. They are here before its first Delta.
    prompt_logprobs: dict[int, list[Logprobs]]

    @property
    def fingerprint(self) -> frozenset[tuple[str, str]] | None:
        """Of the weights that the first choice began on."""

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

    @property
    def named_adapters(self) -> Mapping[str, Adapter]:
        """Safe on any thread."""

    def check_room(self, preparing: int, claim: Claim) -> None:
        """Raise GenerationError if a request would be refused, behind `preparing` others."""

    def count_ignored_field(self) -> None:
        """For the metrics. Safe on any thread."""

    async def start(self, *generations: Generation, record: RequestRecord) -> Reply:
        """Wait for the first token, or raise GenerationError. Cancelling it frees everything.

        The generations are one request's. They differ only in prompt, `max_tokens` and seed.
        What becomes of them on the workers goes into `record`.
        """
