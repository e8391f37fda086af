"""Tells a draining worker where its sequences and its cache should go."""

from baton.protocol.messages import Bequeath
from baton_router.fleet import Fleet
from baton_router.placement import choose_heir
from baton_router.sequence import Worker

RETRY_S = 0.5  # between tries for one sequence


def evacuate(worker: Worker, fleet: Fleet, workers: dict[str, Worker], now: float) -> None:
    """Call it on each of the worker's updates. What finds no peer with room goes on in place."""
    if worker.view.info.role == "decode":
        for sequence in worker.sequences:
            if sequence.decoding and not sequence.target and now >= sequence.migrate_after:
                sequence.migrate_after = now + RETRY_S
                if heir := choose_heir(fleet, worker.view, sequence.position + 1):
                    sequence.moving_since = now
                    sequence.migrate(workers[heir.id])
    if not worker.bequeathed and (heir := choose_heir(fleet, worker.view, 0)):
        worker.bequeathed = True
        worker.send(Bequeath(heir.peer))
