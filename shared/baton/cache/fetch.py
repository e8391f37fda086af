"""A prefix on its way up by one tier."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Fetch:
    """Once it is `over`, whoever waited looks in the cache again. It may have brought nothing."""

    over: bool = False
    void: bool = False  # the cache was emptied meanwhile
    then: list[Callable[[], None]] = field(default_factory=list)

    def end(self) -> None:
        self.over = True
        while self.then:
            self.then.pop(0)()
