"""Takes in sequences and prefixes that peers push. It runs on the engine's thread."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec import Struct

from baton.handoff.movers import Movers
from baton.handoff.quarantine import Key, Quarantine
from baton.protocol.messages import Adopted, WorkerInfo
from baton.protocol.peers import UNEQUAL, Accept, Closed, Commit, Decline, Ended, Offer
from baton.request_log import note
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence

log = logging.getLogger(__name__)

Reply = Callable[[Struct], None]


@dataclass(eq=False, slots=True)
class Arrival:
    offer: Offer
    sequence: Sequence
    reply: Reply  # one for each connection
    held: int = 0  # leading pages that came from this worker's cache
    agent: str | None = None  # the one that the sender was told to write to, once accepted

    @property
    def key(self) -> Key:
        return self.offer.sender.id, self.offer.id


class Receiver:
    def __init__(
        self, info: WorkerInfo, scheduler: Scheduler, mover: Movers, quarantine: Quarantine
    ) -> None:
        self.arrivals: dict[Key, Arrival] = {}  # in the order of their offers
        self.quarantine = quarantine
        self.received_bytes = 0
        self._info = info
        self._scheduler = scheduler
        self._mover = mover
        self._memory = scheduler.memory
        self._connections: dict[Reply, str] = {}

    def connected(self, sender: str, reply: Reply) -> None:
        self._connections[reply] = sender

    def disconnected(self, reply: Reply) -> None:
        del self._connections[reply]
        self.decline(lambda arrival: arrival.reply is reply, "the link was lost")

    def on_offer(self, offer: Offer, reply: Reply, objection: str | None) -> None:
        ours, theirs = self._info.pairing, dict(offer.fingerprint)
        theirs.pop(UNEQUAL, None)
        if self._mover.unequal and not offer.heads:
            objection = "the sender is too old to write to ranks of unequal size"
        for field in ours | theirs:  # in order: the layout, which follows from the others, is last
            if ours.get(field) != theirs.get(field):
                objection = f"{field} differs: {theirs.get(field)} against {ours.get(field)}"
                log.error("Refusing to pair with worker %s: %s", offer.sender.id, objection)
                break
        if offer.job.prompt_len + offer.job.sampling.max_tokens > self._info.max_model_len + 1:
            objection = objection or "the sequence would outgrow the receiver's max_model_len"
        if objection:
            reply(Decline(offer.id, objection))
            return
        arrival = Arrival(offer, Sequence(offer.job, offer.router), reply)
        self.arrivals[arrival.key] = arrival

    def on_commit(self, sender: str, commit: Commit, reply: Reply) -> None:
        arrival = self.arrivals.pop((sender, commit.id), None)
        reply(Closed(commit.id, adopted=arrival is not None))
        if arrival is None:
            self.quarantine.lift((sender, commit.id))
            return
        sequence, layout = arrival.sequence, self._memory.layout
        assert sequence.holding
        pages = sequence.holding.pages[arrival.held :].tolist()
        senders = arrival.offer.heads or layout.implied_arrangement(arrival.offer.degree)
        self._mover.receive(pages, sequence.holding.slot, senders)
        if arrival.offer.cargo == "prefix":
            sequence.launched = sequence.computed = len(sequence.tokens)
            self._scheduler.end(sequence)  # which files it
        else:
            sequence.tokens.extend(commit.tokens)
            self._scheduler.activate(sequence)
            adopted = Adopted(*sequence.key, len(sequence.tokens))
            self._scheduler.outbox.append((sequence.router, adopted))
            note(sequence.job.request, f"arrived from {sender} at token {adopted.position}")
        written = layout.pages_for(sequence.computed) - arrival.held
        self.received_bytes += written * layout.page_bytes + layout.slot_bytes

    def on_ended(self, sender: str, ended: Ended, reply: Reply) -> None:
        if arrival := self.arrivals.get((sender, ended.id)):
            self._drop(arrival)
        if ended.write_failed:
            self.quarantine.fence((sender, ended.id))
        else:
            self.quarantine.lift((sender, ended.id))
        reply(Closed(ended.id, adopted=False))

    def decline(self, unwanted: Callable[[Arrival], bool], reason: str) -> None:
        for arrival in [each for each in self.arrivals.values() if unwanted(each)]:
            self._drop(arrival)
            arrival.reply(Decline(arrival.offer.id, reason))

    def advance(self) -> None:
        """Accept waiting offers in their turn, as far as there is room."""
        full = False
        held_back: set[str] = set()  # groups that have their share, and must not hold up the rest
        for arrival in self._in_turn():
            offer = arrival.offer
            if arrival.sequence.key in self._scheduler.sequences:
                reason = "the receiver still has this sequence"
            elif self.quarantine.blocks(offer.sender.id):
                reason = "too much memory is in quarantine for this sender"
            elif full or offer.job.group in held_back:
                reason = "the receiver has no room"
            elif not self._scheduler.adapters.allows(offer.job.adapter):
                reason = "the receiver has no place for its adapter"
            elif not self._is_within_share(arrival):
                reason = "its request has its share of the receiver"
                held_back.add(offer.job.group)
            elif self._accept(arrival):
                continue
            else:
                reason, full = "the receiver has no room", offer.cargo == "prefilled"
            if offer.cargo != "prefilled":
                del self.arrivals[arrival.key]
                arrival.reply(Decline(offer.id, reason))
        in_use = (each.agent for each in self.arrivals.values() if each.agent)
        self.quarantine.check(self._connections.values(), in_use)

    @property
    def queued(self) -> int:
        return sum(arrival.agent is None for arrival in self.arrivals.values())

    def _in_turn(self) -> Iterator[Arrival]:
        """Prefilled sequences come first. They are the only ones that wait for room."""
        waiting = [each for each in self.arrivals.values() if each.agent is None]
        prefilled = {each.sequence: each for each in waiting if each.offer.cargo == "prefilled"}
        yield from map(prefilled.__getitem__, self._scheduler.in_turn(list(prefilled)))
        yield from (each for each in waiting if each.sequence not in prefilled)

    def _needs(self, arrival: Arrival) -> tuple[int, list[int]]:
        """The tokens to make room for, and the leading pages that the cache has of them."""
        match = self._memory.tree.match(arrival.offer.job.salt, arrival.sequence.packed(-1))
        held = match.pages[: match.shared // self._memory.layout.page_tokens]
        return min(arrival.offer.room, self._info.max_model_len), list(held)

    def _is_within_share(self, arrival: Arrival) -> bool:
        scheduler = self._scheduler
        return not arrival.offer.job.group or scheduler.shares.allows(
            arrival.sequence, *self._needs(arrival), scheduler.seated
        )

    def _accept(self, arrival: Arrival) -> bool:
        sequence, offer = arrival.sequence, arrival.offer
        room, shared = self._needs(arrival)
        if not self._scheduler.reserve(sequence, room, shared):
            return False
        held = len(shared)
        holding, target = sequence.holding, self.quarantine.target
        assert holding
        arrival.held, arrival.agent = held, target.agent
        arrival.reply(Accept(offer.id, held, holding.pages[held:].tolist(), holding.slot, target))
        return True

    def _drop(self, arrival: Arrival) -> None:
        del self.arrivals[arrival.key]
        if arrival.agent:
            assert arrival.sequence.phase is Phase.ARRIVING
            holding = self._scheduler.unseat(arrival.sequence)
            self._scheduler.end(arrival.sequence)
            self.quarantine.add(
                arrival.key, holding, arrival.held, arrival.offer.process, arrival.agent
            )
