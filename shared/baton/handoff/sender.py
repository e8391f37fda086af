"""Pushes sequences and cached prefixes to peers. It runs on the engine's thread and never waits."""

import itertools
import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from baton.handoff.departure import Departure, Stage
from baton.handoff.movers import Movers
from baton.handoff.peers import Peers
from baton.handoff.write import Write
from baton.protocol.messages import Job, Peer, Returned, Sampling, Stayed, WorkerInfo
from baton.protocol.peers import (
    UNEQUAL,
    Accept,
    Cargo,
    Closed,
    Commit,
    Decline,
    Ended,
    FromReceiver,
    Offer,
)
from baton.protocol.tokens import cut
from baton.request_log import note
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence

log = logging.getLogger(__name__)

WRITE_TIMEOUT_S = 30.0
MIGRATION_SLACK_TOKENS = 64  # a running sequence may grow by this much before it has to pause
_STEPS_IN_FLIGHT = 2


class Sender:
    def __init__(
        self,
        info: WorkerInfo,
        scheduler: Scheduler,
        mover: Movers,
        peers: Peers,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self.departures: dict[int, Departure] = {}
        self._info = info
        self._scheduler = scheduler
        self._memory = scheduler.memory
        self._mover = mover
        self._peers = peers
        self._post = post
        self._fingerprint = info.pairing | ({UNEQUAL: "yes"} if mover.unequal else {})
        self._ids = itertools.count(1)
        peers.listen(self._on_message, self._on_lost)

    def send(self, sequence: Sequence, peer: Peer) -> None:
        """Hand off a sequence: after its first token if it `leaves`, else as soon as may be."""
        cargo: Cargo = "prefilled" if sequence.leaves else "running"
        departure = Departure(next(self._ids), peer, cargo, sequence)
        self.departures[departure.id] = departure

    @property
    def is_awaited(self) -> bool:
        """Whether a peer may be keeping room for something of this worker's."""
        return bool(self.departures) or self._peers.owes_word

    def is_sending(self, sequence: Sequence) -> bool:
        return any(
            each.sequence is sequence and each.stage is not Stage.ABANDONED
            for each in self.departures.values()
        )

    def push(self, tokens: bytes, salt: str, peer: Peer, pushed: Callable[[bool], None]) -> None:
        """Copy the deepest resumable prefix of `tokens` into the peer's cache."""
        match = self._memory.tree.match(salt, tokens)
        if not match.resume:
            _log_uncopied(peer, "the cache no longer has it")
            pushed(False)
            return
        number, prefix = next(self._ids), cut(tokens, 0, match.resume)
        job = Job(
            request=f"prefix-{self._info.id}-{number}",
            attempt=0,
            tokens=prefix,
            prompt_len=match.resume,
            sampling=Sampling(max_tokens=1),
            salt=salt,
        )
        sequence = Sequence(job, router="")
        pages = match.pages[: self._memory.layout.pages_for(match.resume)]
        sequence.holding, sequence.phase = self._memory.pin(pages, match.slot), Phase.PARKED
        sequence.launched = sequence.computed = match.resume
        self.departures[number] = Departure(number, peer, "prefix", sequence, pushed)

    def advance(self) -> None:
        """Take every handoff as far as the steps confirmed so far allow."""
        for departure in list(self.departures.values()):
            sequence, stage = departure.sequence, departure.stage
            if stage in (Stage.ABANDONED, Stage.COMMITTING):
                if stage is Stage.COMMITTING and self._overdue(departure):
                    self._abandon(departure, "the last write or its answer timed out")
            elif sequence.phase is Phase.ENDED:
                self._abandon(departure, "the sequence ended")
            elif stage is Stage.PENDING:
                # Only now, so that no reservation waits on a sequence that waits for memory.
                if sequence.holding:
                    self._offer(departure)
            elif sequence.holding is not departure.holding or sequence.phase is Phase.WAITING:
                self._abandon(departure, "the sequence was preempted")
            elif departure.pinned and self._overdue(departure):
                self._abandon(departure, "a write timed out")
            else:
                self._stream(departure)

    def _offer(self, departure: Departure) -> None:
        sequence = departure.sequence
        departure.stage, departure.holding = Stage.OFFERED, sequence.holding
        departure.offered = departure.room = len(sequence.tokens)
        if departure.cargo == "running":
            departure.room += MIGRATION_SLACK_TOKENS
        offer = Offer(
            id=departure.id,
            cargo=departure.cargo,
            job=replace(sequence.job, tokens=sequence.packed()),
            router=sequence.router,
            room=departure.room,
            fingerprint=self._fingerprint,
            sender=Peer(self._info.id, self._info.address),
            process=self._mover.process,
            degree=len(self._mover.arrangement),
            heads=self._mover.arrangement,
        )
        self._peers.connection(departure.peer).send(offer)

    def _stream(self, departure: Departure) -> None:
        sequence, layout = departure.sequence, self._memory.layout
        assert sequence.holding
        idle = departure.stage is Stage.STREAMING and not departure.pinned
        final = sequence.computed // layout.page_tokens
        if departure.cargo == "running" and sequence.launched >= sequence.prefill_end:
            ahead = _STEPS_IN_FLIGHT * self._scheduler.row_tokens
            full = sequence.launched + ahead >= departure.room
            if full or (idle and final - departure.sent <= 1):
                sequence.phase = Phase.PARKED
        if not idle:
            return
        if sequence.phase is Phase.PARKED and not sequence.in_flight:
            self._scheduler.settle(sequence)
            if self._scheduler.is_settled(sequence.holding.slot):
                departure.stage = Stage.COMMITTING
                self._write(departure, layout.pages_for(sequence.computed))
        elif final > departure.sent:
            self._write(departure, final)

    def _write(self, departure: Departure, upto: int) -> None:
        accept, holding = departure.accept, departure.holding
        assert accept and holding
        own = holding.pages[departure.sent : upto]
        pages = list(zip(own, accept.pages[departure.sent - accept.held :], strict=False))
        assert len(pages) == len(own), "the sequence outgrew its reservation"
        last = departure.stage is Stage.COMMITTING
        slots = [(holding.slot, accept.slot)] if last and holding.slot else []
        departure.sent, departure.active_at = upto, time.monotonic()
        departure.pinned = self._memory.pin(own, holding.slot if last else 0)
        link = self._peers.connection(departure.peer)
        commit = Commit(departure.id, departure.sequence.tokens[departure.offered :].tolist())

        def ended(error: str | None) -> None:
            if last and not error:
                link.send(commit)  # from here, since the engine's thread may be inside a step
            self._post(partial(self._written, departure, error))

        if pages or slots:
            self._mover.write(Write(accept.target, pages, slots, ended))
        else:
            ended(None)

    def _written(self, departure: Departure, error: str | None) -> None:
        assert departure.pinned
        self._memory.release(departure.pinned)
        departure.pinned, departure.write_failed = None, error is not None
        if departure.stage is Stage.ABANDONED:
            self._conclude(departure)
        elif error:
            self._abandon(departure, f"a write failed: {error}", uncommitted=True)

    def _on_message(self, peer: Peer, message: FromReceiver) -> None:
        assert isinstance(message, Accept | Decline | Closed)
        departure = self.departures.get(message.id)
        if departure is None or departure.stage is Stage.ABANDONED:
            return
        if isinstance(message, Accept):
            departure.stage, departure.accept = Stage.STREAMING, message
            departure.sent = message.held
            self._peers.note_target(peer, message.target)
        elif isinstance(message, Decline):
            self._abandon(departure, message.reason, uncommitted=True)
        elif not message.adopted:
            self._abandon(departure, "the receiver had given the handoff up", uncommitted=True)
        else:
            del self.departures[departure.id]
            self._let_go(departure, adopted=True)

    def _on_lost(self, peer: Peer, reason: str) -> None:
        for departure in list(self.departures.values()):
            if departure.peer == peer and departure.stage not in (Stage.PENDING, Stage.ABANDONED):
                self._abandon(departure, reason)

    def _overdue(self, departure: Departure) -> bool:
        return time.monotonic() - departure.active_at > WRITE_TIMEOUT_S

    def _abandon(self, departure: Departure, reason: str, uncommitted: bool = False) -> None:
        """`uncommitted`: the peer is known not to have adopted it, though Commit may be out."""
        sequence, stage = departure.sequence, departure.stage
        departure.stage = Stage.ABANDONED
        if stage is Stage.PENDING:
            del self.departures[departure.id]
        elif not departure.pinned:
            self._conclude(departure)
        if departure.cargo == "prefix":
            _log_uncopied(departure.peer, reason)
        if departure.cargo == "prefix" or sequence.phase is Phase.ENDED:
            self._let_go(departure, adopted=False)
            return
        event = f"was not handed off to {departure.peer.id}: {reason}"
        note(sequence.job.request, event, logging.WARNING)
        if departure.cargo == "running" and (uncommitted or stage is not Stage.COMMITTING):
            if sequence.phase is Phase.PARKED:
                sequence.phase = Phase.RUNNING
            self._scheduler.outbox.append((sequence.router, Stayed(*sequence.key, reason)))
        else:
            returned = Returned(*sequence.key, "handoff", reason)
            self._scheduler.outbox.append((sequence.router, returned))
            self._let_go(departure, adopted=False)

    def _conclude(self, departure: Departure) -> None:
        del self.departures[departure.id]
        self._peers.announce_end(departure.peer, Ended(departure.id, departure.write_failed))

    def _let_go(self, departure: Departure, adopted: bool) -> None:
        if departure.pushed:
            assert departure.sequence.holding
            self._memory.release(departure.sequence.holding)
            departure.pushed(adopted)
            return
        if adopted:
            note(departure.sequence.job.request, f"was handed off to {departure.peer.id}")
        self._scheduler.end(departure.sequence)


def _log_uncopied(peer: Peer, reason: str) -> None:
    log.info("A cached prefix was not copied to %s: %s", peer.id, reason)
