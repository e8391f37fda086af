"""Keeps a bad measurement from starving its worker of the work that would correct it.

A worker that looks slow gets no work, and so is never measured again. So once it has been passed
over often enough, placement takes it for as fast as the best until it has had one job: a trial.
"""

from collections.abc import Collection

# In requests for each worker of the fleet. Each trial that changes nothing doubles the wait.
FIRST_WAIT = 2
LONGEST_WAIT = 128
CHANGE = 1.5  # a rate that has moved by this factor is a new one, and is soon tried again
FADE = 0.95  # of the largest recent job, with each request
SMALLEST_SHARE = 0.25  # of that job; a smaller one says too little about a rate to be a trial


class Trust:
    """In one measured rate of one worker."""

    __slots__ = ("_rate", "passed_over", "wait")

    def __init__(self) -> None:
        self.passed_over = 0
        self.wait = FIRST_WAIT
        self._rate = 0.0

    def report(self, rate: float) -> None:
        if not self._rate / CHANGE <= rate <= self._rate * CHANGE:
            self._rate, self.wait = rate, FIRST_WAIT


class Trials:
    """Of one kind of rate. For each request, call `begin`, and then `end` once it is placed."""

    def __init__(self) -> None:
        self.due: set[Trust] = set()  # the rates that this request's placement should disregard
        self._trusts: Collection[Trust] = ()
        self._largest = 0.0

    def begin(self, tokens: int, trusts: Collection[Trust]) -> None:
        self._largest = max(tokens, FADE * self._largest)
        self._trusts = trusts if tokens >= SMALLEST_SHARE * self._largest else ()
        workers = len(trusts)
        self.due = {trust for trust in self._trusts if trust.passed_over >= trust.wait * workers}

    def end(self, used: Collection[Trust]) -> None:
        """`used` are the rates that the placed job will measure."""
        for trust in self._trusts:
            trust.passed_over += 1
        for trust in used if self._trusts else ():
            trust.passed_over = 0
            if trust in self.due:
                trust.wait = min(2 * trust.wait, LONGEST_WAIT)
