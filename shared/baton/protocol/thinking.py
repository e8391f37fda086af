"""Where a reply stands against its thinking budget. That follows from its tokens alone."""

from collections.abc import Iterable

from baton.protocol.messages import ThinkingBudget

_OPENS_WITHIN = 3  # tokens: white space may come before the opener, and a later one is only text


class Thinking:
    def __init__(self, budget: ThinkingBudget) -> None:
        self.budget = budget
        self.over = False  # the reasoning has ended, or can no longer begin
        self._open = budget.opener is None
        self._count = 0

    @property
    def must_close(self) -> bool:
        return self._open and not self.over and self._count >= self.budget.tokens

    def advance(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.over:
                return
            self._count += 1
            if self._open:
                self.over = token == self.budget.closer
            elif token == self.budget.opener:
                self._open, self._count = True, 0
            else:
                self.over = self._count >= _OPENS_WITHIN
