"""Whose turn it is on a worker: by priority, and then fairly among tenants, by their weights.

Two things are shared. Seats and pages go to the tenant that holds the least of them. A step's
prompt tokens go to the tenant that has had the fewest, as in weighted fair queueing.
With one tenant at one priority, all of this is first come, first served.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import count

from baton.cache.memory import Memory
from baton.scheduler.sequence import Level, Phase, Sequence

PATIENCE = 32  # the oldest sequence takes the priority of the last of this many that pass it
PARKED_SHARE = 0.75

Rank = tuple[int, float]  # the lower one is given room first


def queues(sequences: Iterable[Sequence]) -> dict[Level, list[Sequence]]:
    """Those of each tenant at each priority, in the order that they had."""
    found: dict[Level, list[Sequence]] = {}
    for sequence in sequences:
        found.setdefault(sequence.level, []).append(sequence)
    return found


def by_priority(sequences: Iterable[Sequence]) -> dict[int, dict[Level, list[Sequence]]]:
    """The `queues`, best first. Each is reversed, so that `pop` gives its next."""
    found: dict[int, dict[Level, list[Sequence]]] = {}
    for level, queue in sorted(queues(sequences).items()):
        found.setdefault(level.priority, {})[level] = queue[::-1]
    return found


class Fairness:
    def __init__(
        self, memory: Memory, seats: int, seated: list[Sequence], step_tokens: int
    ) -> None:
        """`seated` is the scheduler's own list."""
        self._memory = memory
        self._seats = min(seats, memory.slots.total or seats)
        self._seated = seated
        self._step_tokens = step_tokens
        self._numbers = count(1)
        self._worst = -math.inf  # of all priorities so far
        # Virtual time, in prompt tokens for each unit of weight. Each priority has its own.
        self._now: dict[int, float] = {}
        self._served: dict[Level, float] = {}

    # Seats and pages.

    def meet(self, sequence: Sequence) -> None:
        sequence.number = sequence.number or next(self._numbers)
        self._worst = max(self._worst, sequence.level.priority)

    def rank(self, sequence: Sequence) -> Rank:
        return sequence.level.priority, self._held(sequence, self._own(sequence))

    def outranks(self, sequence: Sequence, other: Sequence) -> bool:
        return sequence.level != other.level and self.rank(sequence) < self.rank(other)

    def first(self, heads: list[Sequence]) -> Sequence:
        """Of the first sequences of queues that have one priority, the one to be given room."""
        if len(heads) == 1:
            return heads[0]
        seated = queues(self._staying())
        return min(heads, key=lambda s: (self._held(s, seated.get(s.level, [])), s.number))

    def in_turn(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        """In the order that they are to be given room. Each one that is seated changes it."""
        for left in by_priority(sequences).values():
            while heads := {queue[-1]: queue for queue in left.values() if queue}:
                yield heads[self.first(list(heads))].pop()

    def passes(self, sequence: Sequence, pending: Iterable[Sequence]) -> None:
        """A sequence has been given room, perhaps before some that are `pending` for longer."""
        if (priority := sequence.level.priority) >= self._worst:
            return
        behind = (each for each in pending if each.level.priority > priority)
        oldest = min(behind, key=lambda each: each.number, default=None)
        if oldest and oldest.number < sequence.number:
            oldest.passed += 1
            if oldest.passed % PATIENCE == 0:
                oldest.level = oldest.level._replace(priority=priority)

    def leaves_room(self, sequence: Sequence) -> bool:
        """Whether a tenant whose handoffs are waiting may seat this one too.

        Nothing can take back what a parked sequence holds, so the last of the room stays free.
        """
        if not (sequence.leaves and sequence.has_rivals):
            return True
        pages = self._memory.pages
        wanted = self._memory.layout.pages_for(len(sequence.tokens) - sequence.found)
        fullness = self._share(len(self._seated) + 1, pages.total - pages.available + wanted)
        return fullness <= PARKED_SHARE or not any(
            each.leaves and each.phase is Phase.PARKED for each in self._own(sequence)
        )

    def displaced_by(self, sequence: Sequence) -> Sequence | None:
        """Who gives way to one that lacks room: a worse priority, or a tenant that has more."""
        victim = self._last(each for each in self._movable() if each.level != sequence.level)
        if victim is None or victim.level.priority != sequence.level.priority:
            return victim if victim and victim.level.priority > sequence.level.priority else None
        others = [each for each in self._own(victim) if each is not victim]
        after = self._held(sequence, [*self._own(sequence), sequence])
        return victim if after <= self._held(victim, others) else None

    def least_deserving(self) -> Sequence:
        """Who gives way when running sequences outgrow the pages."""
        running = [each for each in self._seated if each.phase is Phase.RUNNING]
        if len(queues(running)) == 1:
            return running[-1]
        return self._last(self._movable()) or running[-1]

    def _movable(self) -> Iterator[Sequence]:
        """One that was preempted gains a token before it is again, so that it ends some day."""
        for each in self._seated:
            has_gained = len(each.tokens) > each.preempted_at
            if each.phase is Phase.RUNNING and not each.leaves and has_gained:
                yield each

    def _last(self, sequences: Iterable[Sequence]) -> Sequence | None:
        youngest = [queue[-1] for queue in queues(sequences).values()]
        return max(youngest, key=lambda each: (self.rank(each), each.number), default=None)

    def _staying(self) -> Iterator[Sequence]:
        return (each for each in self._seated if each.phase not in (Phase.WAITING, Phase.ENDED))

    def _own(self, sequence: Sequence) -> list[Sequence]:
        return [each for each in self._staying() if each.level == sequence.level]

    def _held(self, owner: Sequence, sequences: list[Sequence]) -> float:
        pages = self._memory.layout.pages_for(sum(len(each.tokens) for each in sequences))
        return self._share(len(sequences), pages) / owner.job.claim.weight

    def _share(self, seats: int, pages: int) -> float:
        return max(seats / self._seats, pages / self._memory.pages.total)

    # A step's prompt tokens.

    def by_turn(self, prefilling: list[Sequence]) -> list[list[Sequence]]:
        """Their queues, in the order in which those may fill a step."""
        found = queues(prefilling)
        for priority in self._now.keys() - {level.priority for level in found}:
            del self._now[priority]  # nobody waits, so nobody is owed anything
            self._served = {k: v for k, v in self._served.items() if k.priority != priority}
        turns = sorted(found.values(), key=lambda own: (own[0].level.priority, self._finish(own)))
        if turns:
            priority = turns[0][0].level.priority
            start = min(self._start(own[0]) for own in turns if own[0].level.priority == priority)
            self._now[priority] = max(self._now.get(priority, 0.0), start)
        return turns

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._now.setdefault(sequence.level.priority, 0.0)
        self._served[sequence.level] = self._start(sequence) + tokens / sequence.job.claim.weight

    def _finish(self, queue: list[Sequence]) -> float:
        """Where a turn would take it, so that among equals the one that asks for less is first."""
        tokens = min(sum(each.prefill_end - each.launched for each in queue), self._step_tokens)
        return self._start(queue[0]) + tokens / queue[0].job.claim.weight

    def _start(self, sequence: Sequence) -> float:
        """A tenant that has asked for little is a step ahead, and can save up no more than that."""
        earliest = self._now.get(sequence.level.priority, 0.0)
        earliest -= self._step_tokens / sequence.job.claim.weight
        return max(self._served.get(sequence.level, earliest), earliest)
