"""How much of a worker the choices of one request may hold, so that others always find room."""

from array import array
from collections.abc import Iterable

from baton.cache.memory import Memory
from baton.scheduler.sequence import Phase, Sequence

SHARE = 0.75  # of the seats and of the pages; a request's first sequence may take more


class Shares:
    def __init__(self, memory: Memory, seats: int) -> None:
        self._memory = memory
        self._seats = int(SHARE * min(seats, memory.slots.total or seats))
        self._pages = int(SHARE * memory.pages.total)

    def allows(
        self, sequence: Sequence, tokens: int, shared: Iterable[int], seated: list[Sequence]
    ) -> bool:
        """Whether its request may also seat this sequence, which begins with `shared` pages."""
        siblings = _choices(seated, sequence.job.group) if sequence.job.group else []
        if not siblings:
            return True
        if len(siblings) >= self._seats:
            return False
        cached = set(shared)
        new = self._memory.layout.pages_for(tokens) - len(cached) + 1
        return _held(siblings, cached) + new <= self._pages

    def outgrown(self, seated: list[Sequence]) -> Sequence | None:
        """The youngest choice of a request whose replies have grown past its share."""
        ledger = self._memory.pages
        if ledger.total - ledger.available + len(seated) <= self._pages:
            return None
        counted: dict[str, int] = {}  # with shared pages more than once, which is quick
        for sequence in seated:
            if group := sequence.job.group:
                counted[group] = counted.get(group, 0) + len(_pages(sequence)) + 1
        for group in (group for group, pages in counted.items() if pages > self._pages):
            choices = _choices(seated, group)
            running = [each for each in choices if each.phase is Phase.RUNNING and not each.leaves]
            if len(running) > 1 and _held(choices) > self._pages:
                return running[-1]
        return None


def step_back(waiting: list[Sequence], started: Sequence) -> bool:
    """Once a request's prompt has had its turn, its other prompts go to the end of the queue.

    Choices of the same prompt keep their places, since they cost next to nothing now.
    Says whether any went.
    """
    group, prompt = started.job.group, started.job.tokens
    if not group:
        return False
    own = (each for each in waiting if each.job.group == group and not each.started)
    later = dict.fromkeys(each for each in own if each.job.tokens != prompt)
    waiting[:] = [*(each for each in waiting if each not in later), *later]
    return bool(later)


def _choices(seated: list[Sequence], group: str) -> list[Sequence]:
    """Without those whose memory comes back with the step in flight."""
    leaving = Phase.WAITING, Phase.ENDED
    return [each for each in seated if each.job.group == group and each.phase not in leaving]


def _held(choices: list[Sequence], more: Iterable[int] = ()) -> int:
    """Their pages, and the one that the scheduler keeps free for each to grow by."""
    return len(set(more).union(*map(_pages, choices))) + len(choices)


def _pages(sequence: Sequence) -> "array[int]":
    assert sequence.holding
    return sequence.holding.pages
