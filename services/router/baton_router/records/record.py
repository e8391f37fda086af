"""What happened to one request. It holds no text of the client's but its id."""

from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import Any, Literal, NamedTuple

CLIENT_LEFT = 499  # nginx's status for it
PHASES = ("preparing", "queue", "prefill", "handoff", "decode")

Reason = Literal[
    "cached_prefix", "pushed_prefix", "prefix_in_progress", "least_load", "only_choice", "rotation"
]


class Placed(NamedTuple):
    """Where a request's first choice was sent, and why."""

    reason: Reason
    prefill: str
    decode: str
    expected_cached_tokens: int
    queued_tokens: int  # that its prefill's worker had yet to compute
    running_sequences: int  # on its decode worker, with those that wait


@dataclass(eq=False, slots=True)
class RequestRecord:
    """Times are of the monotonic clock, and 0 for what has not happened."""

    id: str = ""
    method: str = ""
    route: str = ""  # one of a fixed set: the path's pattern, or "other"
    trace_headers: dict[str, str] = field(default_factory=dict)
    trace_id: str = ""
    status: int = 0  # that it ended with: a stream that began with 200 may still fail
    error: str = ""
    tenant: str = ""
    limit: str = ""  # the tenant's, if one refused it
    model: str = ""  # its first served name
    requested_model: str = ""  # which may be another of its names, or an adapter
    priority: int = 0
    prompt_tokens: int = 0  # of the prompts whose prefill began
    cached_tokens: int = 0
    generated_tokens: int = 0
    placed: Placed | None = None
    workers: dict[str, None] = field(default_factory=dict)  # in the order that it reached them
    resumes: int = 0

    # Of the first choice, but for the last two.
    arrived_at: float = field(default_factory=monotonic)
    admitted_at: float = 0.0
    started_at: float = 0.0
    first_token_at: float = 0.0
    handed_off_at: float = 0.0
    awaits_handoff: bool = False
    ended_at: float = 0.0

    def phases(self, now: float) -> dict[str, tuple[float, float]]:
        """The start and the end of each phase that it has entered. They add up to its whole time.

        Two workers report on a handoff, so its end may be heard of before the first token.
        """
        decoding_at = self.first_token_at
        if decoding_at and (self.handed_off_at or self.awaits_handoff):
            decoding_at = self.handed_off_at and max(self.handed_off_at, decoding_at)
        marks = self.admitted_at, self.started_at, self.first_token_at, decoding_at
        bounds = [self.arrived_at, *filter(None, marks), now]
        phases = dict(zip(PHASES, pairwise(bounds), strict=False))
        if not (self.handed_off_at or self.awaits_handoff):
            phases.pop("handoff", None)
        return phases

    def seconds(self, now: float) -> dict[str, float]:
        return {name: end - start for name, (start, end) in self.phases(now).items()}

    def server_timing(self, now: float) -> str:
        """As the Server-Timing header has it."""
        return ", ".join(f"{name};dur={s * 1e3:.3f}" for name, s in self.seconds(now).items())

    def fields(self) -> dict[str, Any]:
        """Of a request that has ended. Every request has the same ones."""
        seconds = self.seconds(self.ended_at)
        return {
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "error": self.error or None,
            "tenant": self.tenant or None,
            "model": self.model or None,
            "requested_model": self.requested_model or None,
            "priority": self.priority,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "placement": self.placed and self.placed._asdict(),
            "workers": list(self.workers),
            "resumes": self.resumes,
            **{f"{name}_s": round(seconds.get(name, 0.0), 6) for name in PHASES},
            "total_s": round(self.ended_at - self.arrived_at, 6),
            "trace_id": self.trace_id or None,
        }

    def sentence(self) -> str:
        """For a terminal."""
        line = f"{self.method} {self.route} {self.status}"
        if self.tenant:
            line += f" for {self.tenant}"
        if self.prompt_tokens:
            line += f": {self.prompt_tokens} tokens in ({self.cached_tokens} cached)"
            line += f", {self.generated_tokens} out"
        if self.workers:
            line += f", on {' and '.join(self.workers)}"
        seconds = self.seconds(self.ended_at)
        split = ", ".join(f"{name} {s * 1e3:.0f}" for name, s in seconds.items())
        line += f", in {(self.ended_at - self.arrived_at) * 1e3:.0f} ms"
        line += f" ({split})" if self.admitted_at else ""
        return f"{line}: {self.error}" if self.error else line
