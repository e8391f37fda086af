"""Rates that a worker measures of itself, for placement."""

KEPT = 0.95  # of the past, at each new measurement


class Rate:
    """An amount per second, in which large and recent measurements count most."""

    def __init__(self) -> None:
        self._amount = 0.0
        self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        self._amount = KEPT * self._amount + amount
        self._seconds = KEPT * self._seconds + seconds

    @property
    def per_second(self) -> float:
        return self._amount / self._seconds if self._seconds else 0.0
