"""Tells a draining worker where its sequences and its cache should go."""

from baton.protocol.messages import PushPrefixes
from baton_router.fleet import Fleet
from baton_router.placement import choose_successor
from baton_router.sequence import RemoteWorker

RETRY_S = 0.5  # between tries for one sequence


def evacuate(
    worker: RemoteWorker, fleet: Fleet, workers: dict[str, RemoteWorker], now: float
) -> None:
    """Call it on each of the worker's updates. What finds no peer with room goes on in place."""
    if worker.view.info.role == "decode":
        for sequence in worker.sequences:
            if sequence.decoding and not sequence.target and now >= sequence.migrate_after:
                sequence.migrate_after = now + RETRY_S
                size = sequence.position + 1
                if successor := choose_successor(fleet, worker.view, size, sequence.features):
                    sequence.moving_since = now
                    sequence.migrate(workers[successor.id])
    if not worker.has_successor and (successor := choose_successor(fleet, worker.view, 0)):
        worker.has_successor = True
        worker.send(PushPrefixes(successor.peer))
