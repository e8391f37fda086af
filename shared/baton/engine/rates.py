"""What a worker measures of itself, for placement. With no clock, the simulator runs it too."""

import math
from collections.abc import Callable

GAIN = 0.2  # the part of a measurement's error that is corrected at once
SURPRISE = math.log(2)  # an error of more than this factor is believed only when it repeats
MAX_FIRST_FIXED_S = 0.001  # of a rate that starts from its first measurement

SHORT_TOKENS = 2
GROWTH = 4
CONTRAST = 2.5  # a step this many times the shortest is long enough to show what a token costs
SLOW_S = 0.1  # a longer step is not timed twice


class Rate:
    """The time that some work takes: `fixed_s`, plus `unit_s` for each token, row or byte.

    A measurement corrects each of the two by its share of the predicted time. So a tiny job, which
    is nearly all fixed cost, does not make a large one look slow.
    """

    def __init__(self, fixed_s: float = 0.0, unit_s: float = 0.0) -> None:
        self.fixed_s = fixed_s
        self.unit_s = unit_s
        self._last_error = 0.0

    @property
    def per_second(self) -> float:
        """Units, apart from the fixed cost. 0 until there is a measurement."""
        return 1 / self.unit_s if self.unit_s else 0.0

    def seconds(self, units: float) -> float:
        return self.fixed_s + units * self.unit_s

    def add(self, units: float, seconds: float) -> None:
        if units <= 0 or seconds <= 0:
            return
        if not self.unit_s:
            self.fixed_s = min(seconds / 2, MAX_FIRST_FIXED_S)
            self.unit_s = (seconds - self.fixed_s) / units
            return
        predicted = self.seconds(units)
        error, last = math.log(seconds / predicted), self._last_error
        if min(error, last) > SURPRISE or max(error, last) < -SURPRISE:
            correction, self._last_error = min(error, last, key=abs), 0.0
        else:  # one pause of the process, however long, moves the estimate little
            correction, self._last_error = GAIN * max(-SURPRISE, min(error, SURPRISE)), error
        total, fixed, work = predicted * math.exp(correction), self.fixed_s, units * self.unit_s
        self.fixed_s = _moved(fixed, work, total)
        self.unit_s = _moved(work, fixed, total) / units


def _moved(part: float, other: float, total: float) -> float:
    """What `part` becomes when it and `other` move until they add up to `total`.

    Each grows or shrinks at a relative speed that is its share of the sum. That keeps
    1/part - 1/other constant, which leaves a quadratic, and this is its root.
    """
    gap = total * (1 / part - 1 / other)
    return 2 * total / (2 + gap + math.hypot(gap, 2))


class StepRates:
    """The costs of an engine's steps. Both kinds start from a prefill step's two costs."""

    def __init__(self, fixed_s: float = 0.0, token_s: float = 0.0) -> None:
        self.prefill = Rate(fixed_s, token_s)
        self._decode = Rate(fixed_s, token_s)
        self._rows = 0

    @property
    def decode_step_s(self) -> float:
        """At the size of the last batch. 0 until there has been one."""
        return self._decode.seconds(self._rows) if self._rows else 0.0

    def add(self, tokens: int, rows: int, seconds: float) -> None:
        """A step that prefilled `tokens` and decoded `rows` sequences."""
        if tokens:
            # The rows' cost is only an estimate, so it may not explain the whole step away.
            self.prefill.add(tokens, max(seconds - rows * self._decode.unit_s, seconds / 4))
        elif rows:
            self._decode.add(rows, seconds)
            self._rows = rows


def fit_steps(time_prefill: Callable[[int], float], longest: int) -> StepRates:
    """The line through a very short step and one that is just long enough to differ from it."""
    short = tokens = min(SHORT_TOKENS, longest)
    # The first run of a size also pays for allocations and page faults.
    short_s = long_s = min(time_prefill(short), time_prefill(short))
    while tokens < longest and long_s < CONTRAST * short_s:
        tokens = min(tokens * GROWTH, longest)
        long_s = time_prefill(tokens)
        if CONTRAST * short_s <= long_s < SLOW_S:
            long_s = min(long_s, time_prefill(tokens))
    # Neither cost may start at nothing: a measurement corrects each in proportion to its size.
    token_s = max(long_s - short_s, long_s / 10) / max(tokens - short, 1)
    return StepRates(max(short_s - short * token_s, short_s / 10), token_s)
