"""How the prompt tokens of a step are divided, among tenants and among long and short prompts."""

from collections.abc import Container, Iterable

from baton.cache.memory import Memory
from baton.scheduler.fairness import Fairness
from baton.scheduler.prefill import cut_chunk
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import Step

LONG_STEPS = 4  # a prefill with more than this many to go leaves half of each to shorter ones
MOST_QUICK_STEPS = 2  # in a row, since they are less efficient
BLOCKING_SHARE = 8  # a step with more than one part in this many is long enough to wait for


class Budget:
    """It also keeps a new tenant's or priority's wait for its first token to about one step."""

    def __init__(self, memory: Memory, fairness: Fairness, most: int) -> None:
        self._memory = memory
        self._fairness = fairness
        self._most = most
        self._quick_steps = 0
        self._blocking: Step | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether a long step is in flight, during which a rival may come.

        The rival would also have to wait for a step that was planned behind it. Planning late
        idles the device for a moment. Shorter steps would cost more, above all with experts.
        """
        return self._blocking is not None

    def confirm(self, step: Step) -> None:
        if step is self._blocking:
            self._blocking = None

    def spend(
        self, step: Step, prefilling: list[Sequence], encoded: Container[bytes], hurry: bool
    ) -> None:
        """Add chunks to a step.

        It stays quick, and the next queue's long chunks stay out, if it has all of the first
        queue's prompts or somebody is in a `hurry` to see it end.
        """
        left = most = self._most
        is_quick = False
        for queue in self._fairness.by_turn([s for s in prefilling if ready_tokens(s, encoded)]):
            may_skip = (
                step.chunks or (hurry and step.decodes)
            ) and self._quick_steps < MOST_QUICK_STEPS
            if may_skip and sum(ready_tokens(s, encoded) for s in queue) > most // BLOCKING_SHARE:
                is_quick = True
                continue
            for_short = min(short_tokens(queue, most, encoded), left // 2)
            for sequence in queue:
                long = is_long(sequence, sequence.launched, most)
                tokens = min(ready_tokens(sequence, encoded), left - for_short if long else left)
                if tokens > 0:
                    chunk = cut_chunk(sequence, tokens, self._memory, step)
                    tokens = chunk.end - chunk.start
                    self._fairness.charge(sequence, tokens)
                    left -= tokens
                    for_short = for_short if long else max(for_short - tokens, 0)
        self._quick_steps = self._quick_steps + 1 if is_quick and left else 0
        if most - left > most // BLOCKING_SHARE and any(s.has_rivals for s in prefilling):
            self._blocking = step


def ready_tokens(sequence: Sequence, encoded: Container[bytes]) -> int:
    """Of a prefill, those that a step could take now."""
    reach = min(sequence.reach(sequence.launched, encoded), sequence.prefill_end)
    return max(reach - sequence.launched, 0)  # its first decode step may be launched already


def is_long(sequence: Sequence, start: int, most: int) -> bool:
    return len(sequence.tokens) - start > LONG_STEPS * most


def short_tokens(prefilling: Iterable[Sequence], most: int, encoded: Container[bytes]) -> int:
    return sum(ready_tokens(s, encoded) for s in prefilling if not is_long(s, s.launched, most))
