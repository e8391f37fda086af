"""What happened to one request, against a server or in a simulation."""

from array import array
from dataclasses import dataclass, field


@dataclass(slots=True)
class Record:
    """Times are seconds on one clock. Latencies count from `planned`, not from `sent`."""

    planned: float
    sent: float = 0.0
    first: float | None = None  # when the first token came
    last: float = 0.0
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    output_tokens: int = 0
    counted_chunks: bool = False  # the server sent no usage, so a chunk counts as a token
    error: str | None = None
    # Only Baton says these two.
    phases: dict[str, float] | None = None  # the seconds of each, as its router measured them
    handed_off: bool | None = None
    # Between chunks with tokens: `repeats[i]` gaps of `gaps[i]` seconds each.
    gaps: "array[float]" = field(default_factory=lambda: array("f"))
    repeats: "array[int]" = field(default_factory=lambda: array("i"))

    def heard(self, now: float, chunks: int = 1) -> None:
        """Note evenly spaced chunks with tokens, the last of which came `now`."""
        if self.first is None:
            self.first = now
        else:
            self.gaps.append((now - self.last) / chunks)
            self.repeats.append(chunks)
        self.last = now

    @property
    def ttft(self) -> float | None:
        return None if self.first is None else self.first - self.planned

    @property
    def tpot(self) -> float | None:
        if self.first is None or self.output_tokens < 2:
            return None
        return (self.last - self.first) / (self.output_tokens - 1)

    @property
    def e2e(self) -> float:
        return self.ended - self.planned

    @property
    def lag(self) -> float:
        return self.sent - self.planned
