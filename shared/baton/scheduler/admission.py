"""Which waiting sequences may start, and in what order. Giving them room is the scheduler's job."""

from collections.abc import Container, Iterator

from baton.cache.memory import Memory
from baton.cache.tree import Match
from baton.scheduler.adapters import AdapterPlaces
from baton.scheduler.budget import is_long, ready_tokens, short_tokens
from baton.scheduler.fairness import Fairness, by_priority
from baton.scheduler.fetching import Fetching
from baton.scheduler.prefill import find_leader, follow
from baton.scheduler.sequence import Level, Sequence
from baton.scheduler.shares import Shares, step_back

AWAITING_IMAGES = 4  # the most sequences that hold memory while they wait for the vision tower


class Admission:
    """One pass over the queue. Each tenant may have a step's worth of prompts seated."""

    def __init__(
        self,
        memory: Memory,
        shares: Shares,
        adapters: AdapterPlaces,
        fairness: Fairness,
        seated: list[Sequence],
        step_tokens: int,
        encoded: Container[bytes],
        fetching: Fetching | None,
    ) -> None:
        self.held_back: set[str] = set()  # groups that have their share
        self.lacks_seat = False
        self._memory = memory
        self._shares = shares
        self._adapters = adapters
        self._fairness = fairness
        self._seated = seated
        self._most = step_tokens
        self._encoded = encoded
        self._fetching = fetching
        self._prefilling = [sequence for sequence in seated if sequence.prefilling]
        self._awaiting = sum(self._awaits_image(s, s.launched) for s in self._prefilling)

    def candidates(
        self, waiting: list[Sequence], free_seats: list[int]
    ) -> Iterator[tuple[Sequence, Match]]:
        """Each is to be started before the next is asked for, or else the pass is over."""
        for priority, left in by_priority(waiting).items():
            if max(self._room(Level(priority, None))) <= 0:
                return  # better priorities fill the step
            while heads := {queue[-1]: level for level, queue in left.items() if queue}:
                level = heads[self._fairness.first(list(heads))]  # its own may have risen since
                if found := self._next_of(left[level], level, free_seats):
                    yield found
                    self._prefilling.append(sequence := found[0])
                    self._awaiting += self._awaits_image(sequence, sequence.launched)
                    if step_back(waiting, sequence):
                        left[level] = [each for each in waiting[::-1] if each.level == level]
                elif self.lacks_seat:
                    return

    def _next_of(
        self, queue: list[Sequence], level: Level, free_seats: list[int]
    ) -> tuple[Sequence, Match] | None:
        """Takes sequences off the queue's end, and all of them if none can start."""
        budget, for_short = self._room(level)
        while queue and max(budget, for_short) > 0 and not (sequence := queue.pop()).holding:
            if not self._fairness.leaves_room(sequence):
                break
            if not self._adapters.allows(sequence.job.adapter):
                continue
            if not free_seats and not self._fairness.displaced_by(sequence):
                self.lacks_seat = True
                break
            if sequence.job.group in self.held_back:
                continue
            if self._fetching and self._fetching.is_under_way(sequence):
                continue
            if budget <= 0 and is_long(sequence, sequence.found, self._most):
                continue
            if self._awaiting >= AWAITING_IMAGES and self._awaits_image(sequence, sequence.found):
                continue
            if sequence.awaits:
                leader, position = sequence.awaits
                if leader.prefilling and leader.computed < position:
                    continue
            match = self._match(sequence)
            if sequence.awaits or (budget <= 0 and is_long(sequence, sequence.found, self._most)):
                continue
            whole = match.pages[: match.resume // self._memory.layout.page_tokens]
            if not self._shares.allows(sequence, len(sequence.tokens), whole, self._seated):
                self.held_back.add(sequence.job.group)
            elif not (self._fetching and self._fetching.defers(sequence, match, len(free_seats))):
                return sequence, match
        queue.clear()
        return None

    def _room(self, level: Level) -> tuple[int, int]:
        """What a step has left for any prompt, and for a short one, after those seated before."""
        ahead = [
            each
            for each in self._prefilling
            if each.level == level or each.level.priority < level.priority
        ]
        budget = self._most - sum(ready_tokens(each, self._encoded) for each in ahead)
        return budget, self._most // 2 - short_tokens(ahead, self._most, self._encoded)

    def _awaits_image(self, sequence: Sequence, start: int) -> bool:
        return sequence.reach(start, self._encoded) < len(sequence.tokens)

    def _match(self, sequence: Sequence) -> Match:
        """What the cache has of a sequence. Sets `awaits` if another is about to add to that."""
        sequence.awaits = None
        if not self._memory.caching or sequence.scores_prompt:
            return Match()
        prefix, has_slot = sequence.packed(-1), bool(self._memory.layout.slot)
        match = self._memory.tree.match(sequence.job.salt, prefix)
        sequence.found = match.resume
        if self._fetching:
            self._fetching.look(sequence, prefix, match)
        # To wait for one of a worse priority would be to take that priority.
        leaders = [s for s in self._prefilling if s.level.priority <= sequence.level.priority]
        if found := find_leader(sequence, prefix, sequence.found, leaders, has_slot):
            leader, shared = found
            match.shared = max(match.shared, shared)
            if position := follow(leader, shared, sequence.found, has_slot):
                sequence.awaits, sequence.found = (leader, position), position
        return match
