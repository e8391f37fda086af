"""Lets a request's choices onto the workers a few at a time, so that other requests get theirs."""

from itertools import groupby, islice

from baton_router.sequence import RoutedSequence


class Turns:
    """Each choice goes from `_backlog` to `_queued`, decodes, and ends. It may end at any point."""

    def __init__(self, sequences: list[RoutedSequence]) -> None:
        self._backlog = dict.fromkeys(sequences)
        self._begun: set[RoutedSequence] = set()
        self._queued: set[RoutedSequence] = set()  # begun, and not yet decoding

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def take(self, most_begun: int, most_queued: int) -> list[list[RoutedSequence]]:
        """The choices whose turn has come, by prompt."""
        room = min(most_begun - len(self._begun), most_queued - len(self._queued))
        taken = list(islice(self._backlog, max(room, 0)))
        for sequence in taken:
            del self._backlog[sequence]
        self._begun.update(taken)
        self._queued.update(taken)
        return [list(same) for _, same in groupby(taken, lambda sequence: sequence.prompt)]

    def dequeue(self, sequence: RoutedSequence) -> None:
        self._queued.discard(sequence)

    def end(self, sequence: RoutedSequence) -> None:
        self._backlog.pop(sequence, None)
        self._begun.discard(sequence)
