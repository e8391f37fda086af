"""An engine that takes commands. All of its state belongs to one thread; others `post` to it."""

import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from baton.engine.logits_processor import LogitsProcessor
from baton.engine.loop import Engine
from baton.handoff.peers import Peers
from baton.handoff.quarantine import CHECK_S, Quarantine
from baton.handoff.receiver import Receiver, Reply
from baton.handoff.sender import Sender
from baton.inbox import Inbox
from baton.lanes import LaneFull
from baton.options import WorkerOptions
from baton.protocol import messages
from baton.protocol.adapters import KeepAdapters, ReadAdapter
from baton.protocol.messages import (
    CacheReset,
    Cancel,
    Checksum,
    Command,
    Drain,
    Failed,
    Generate,
    Hello,
    Job,
    Load,
    Migrate,
    Peer,
    Push,
    Pushed,
    PushPrefixes,
    ResetCache,
    Returned,
    Role,
    Stayed,
    Switch,
    WorkerInfo,
)
from baton.protocol.peers import Commit, Ended, Offer
from baton.request_log import note
from baton.scheduler.sequence import Phase, Sequence
from baton.worker.adapters import AdapterKeeper
from baton.worker.checksum import checksum
from baton.worker.drain import Draining
from baton.worker.intake import Prepared
from baton.worker.network import Network
from baton.worker.ranks.group import RankGroup
from baton.worker.ranks.movers import GroupMovers
from baton.worker.router_links import RouterLinks, Send
from baton.worker.tiers import open_tiers

log = logging.getLogger(__name__)

CANCELLED = "the request was cancelled"


class Worker:
    def __init__(
        self,
        engine: Engine,
        group: RankGroup,
        info: WorkerInfo,
        options: WorkerOptions,
        network: Network,
    ) -> None:
        self.engine = engine
        self.info = info
        self.wants_restart = False
        self._options = options
        self._scheduler = scheduler = engine.scheduler
        self._inbox = Inbox()
        self.post = self._inbox.put
        self._accepted_jobs = 0
        self._draining: Draining | None = None
        self._group = group
        self._network = network
        self._mover = GroupMovers(engine.runner.pools, group) if info.can_hand_off else None
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None
        if self._mover:
            hello = Hello(messages.VERSION, options.fleet_token, info.id, "worker")
            peers = Peers(hello, network.loop, self._mover, self.post)
            self.sender = Sender(info, scheduler, self._mover, peers, self.post)
            quarantine = Quarantine(scheduler.memory, self._mover, self.post)
            self.receiver = Receiver(info, scheduler, self._mover, quarantine)
        held = engine.runner.adapters
        in_use = self._adapters_in_use
        self.adapters = AdapterKeeper(held, group, self.post, in_use) if held else None
        self._offloader = open_tiers(engine, group, options, info.pairing, self.post)
        self._routers = RouterLinks(scheduler, self.adapters, self._measure())

    @property
    def load(self) -> Load:
        return self._routers.load

    def run(self) -> None:
        """Serve until drained for good."""
        while role := self._serve():
            log.info("Worker %s is now a %s worker", self.info.id, role)
            self.info, self._draining = replace(self.info, role=role), None
            self._routers.load = self._measure()
            # Each router dials again, and starts from the new role and a snapshot of the cache.
            self._network.hang_up_on_routers()

    def _serve(self) -> Role | None:
        """Until a drain is over. Returns the role to go on in, if any."""
        while not (self._draining and self._draining.is_over(bool(self._routers.links))):
            stepped = self.engine.step(self._attend)
            # Only here: `attend` also runs while a planned step has yet to read its images.
            encoded = self.engine.runner.images.advance(self._scheduler, self._wake)
            if not stepped and not encoded:
                self._take_posts(CHECK_S)
                if self._scheduler.waiting:
                    self.engine.step(self._attend)  # which reports that the job came, and began
            self._attend(0)
        for sequence in list(self._scheduler.sequences.values()):
            self._give_back(sequence, "the worker's drain timed out")
        self._publish()
        return self._draining.next_role

    def close(self) -> None:
        if self._mover:
            self._mover.close()
        if self._offloader:
            self._offloader.close()

    def with_health(self, load: Load) -> Load:
        """Safe on any thread: a stalled engine cannot say so itself."""
        since = self.engine.busy_since
        stalled = since is not None and time.monotonic() - since > self._options.stall_timeout
        return replace(load, stalled=stalled)

    def drain(self, next_role: Role | None = None) -> None:
        """An order to exit replaces an order to switch, but not the other way round."""
        if self._draining:
            self._draining.next_role = self._draining.next_role and next_role
            return
        log.info("Draining %d sequences", len(self._scheduler.sequences))
        timeout = self._options.drain_timeout
        self._draining = Draining(self._scheduler, self.sender, timeout, next_role)
        for sequence in [each for each in self._scheduler.waiting if not each.started]:
            self._give_back(sequence, "the worker is draining")
        if self.receiver:
            self.receiver.decline(lambda each: each.agent is None, "the receiver is draining")

    # What routers say.

    def router_joined(self, router: str, send: Send) -> None:
        if former := self._routers.links.get(router):
            self.router_left(router, former)
        self._publish()
        self._routers.add(router, send)

    def router_left(self, router: str, send: Send) -> None:
        if self._routers.links.get(router) is send:
            self._routers.remove(router)
            if self.receiver:
                self.receiver.decline(lambda each: each.offer.router == router, CANCELLED)
            for sequence in list(self._scheduler.sequences.values()):
                if sequence.router == router:
                    self._cancel(sequence.key)

    def obey(self, router: str, command: Command) -> None:
        match command:
            case Cancel(request, attempt):
                self._cancel((request, attempt))
            case Migrate(request, attempt, peer):
                if sequence := self._scheduler.sequences.get((request, attempt)):
                    self._migrate(sequence, peer)
            case Push(id, tokens, salt, peer):
                self._push(tokens, salt, peer, partial(self._pushed, router, id))
            case Checksum():
                self._scheduler.outbox.append((router, checksum(self.engine, self._group, command)))
            case ResetCache(id):
                self._scheduler.forget_prefixes(partial(self._was_reset, router, id))
            case Drain():
                self.drain()
            case Switch(role) if role != self.info.role:
                self.drain(role)
            case PushPrefixes(peer) if self._draining:
                self._draining.name_successor(peer)
            case ReadAdapter() | KeepAdapters() if self.adapters:
                self.adapters.obey(router, command)

    def generate(self, router: str, command: Generate, prepared: Prepared | str) -> None:
        """A text in place of what was prepared says why the job cannot run."""
        self._accepted_jobs += 1
        job, peer = command.job, command.decode
        if isinstance(prepared, LogitsProcessor) and prepared.error:
            prepared = prepared.error
        if isinstance(prepared, str | LaneFull):
            full = isinstance(prepared, LaneFull)
            failed = Failed(job.request, job.attempt, str(prepared), not full, overloaded=full)
            self._scheduler.outbox.append((router, failed))
            return
        sequence = Sequence(job, router, leaves=peer is not None and self.sender is not None)
        if sequence.key in self._scheduler.sequences:
            return
        sequence.processor = prepared
        self._scheduler.add(sequence)
        note(job.request, f"was taken in with {len(sequence.tokens)} tokens, attempt {job.attempt}")
        if self._draining:
            self._give_back(sequence, "the worker is draining")
        elif not self._holds_adapter(job):  # the router has yet to hear that it was dropped
            self._give_back(sequence, "the worker does not hold its adapter")
        elif peer and self.sender and sequence.generated + 1 < job.sampling.max_tokens:
            self.sender.send(sequence, peer)

    def _cancel(self, key: tuple[str, int]) -> None:
        if self.receiver:
            self.receiver.decline(lambda each: each.sequence.key == key, CANCELLED)
        if sequence := self._scheduler.sequences.get(key):
            note(sequence.job.request, "was dropped")
            self._scheduler.end(sequence)

    def _migrate(self, sequence: Sequence, peer: Peer) -> None:
        if sequence.phase is Phase.WAITING:
            self._give_back(sequence, "it was waiting for memory, and has none to move")
        elif self.sender and sequence.phase is Phase.RUNNING and not sequence.leaves:
            if not self.sender.is_sending(sequence):
                self.sender.send(sequence, peer)
        elif not self.sender or not self.sender.is_sending(sequence):
            stayed = Stayed(*sequence.key, "the sequence cannot be handed off now")
            self._scheduler.outbox.append((sequence.router, stayed))

    def _push(self, tokens: bytes, salt: str, peer: Peer, pushed: Callable[[bool], None]) -> None:
        def push() -> None:
            assert self.sender
            self.sender.push(tokens, salt, peer, pushed)
            self._wake()  # an idle worker would otherwise sleep before it makes the offer

        if self.sender:
            self._scheduler.restore(salt, tokens, push)
        else:
            pushed(False)

    def _was_reset(self, router: str, id: int, ok: bool) -> None:
        self._scheduler.outbox.append((router, CacheReset(id, ok)))

    def _pushed(self, router: str, id: int, ok: bool) -> None:
        self._scheduler.outbox.append((router, Pushed(id, ok)))

    def _give_back(self, sequence: Sequence, reason: str) -> None:
        returned = Returned(*sequence.key, "draining", reason)
        self._scheduler.outbox.append((sequence.router, returned))
        self._cancel(sequence.key)

    # What peers say.

    def hear_peer(
        self, sender: str, message: Offer | Commit | Ended, reply: Reply, prepared: Prepared
    ) -> None:
        assert self.receiver
        match message:
            case Offer():
                self.receiver.on_offer(message, reply, self._objection_to_offer(message))
                if arrival := self.receiver.arrivals.get((sender, message.id)):
                    arrival.sequence.processor = prepared
            case Commit():
                self.receiver.on_commit(sender, message, reply)
            case Ended():
                self.receiver.on_ended(sender, message, reply)

    def _objection_to_offer(self, offer: Offer) -> str | None:
        if self._draining:
            return "the receiver is draining"
        if offer.job.images and not self.engine.runner.model.vision:
            return "the receiver takes no images"
        if not self._holds_adapter(offer.job):
            return "the receiver does not hold its adapter"
        if offer.cargo == "prefix":
            return None if self.info.prefix_caching else "the receiver caches nothing"
        is_linked = offer.router in self._routers.links
        return None if is_linked else "the receiver has no link to the router"

    # LoRA adapters.

    def _holds_adapter(self, job: Job) -> bool:
        return not job.adapter or bool(self.adapters and job.adapter in self.adapters.digests)

    def _adapters_in_use(self) -> set[str]:
        scheduler, arrivals = self._scheduler, self.receiver.arrivals if self.receiver else {}
        arriving = (arrival.sequence for arrival in arrivals.values())
        return {each.job.adapter for each in (*scheduler.waiting, *scheduler.seated, *arriving)}

    # Between and during steps.

    def _wake(self) -> None:
        self.post(lambda: None)

    def _attend(self, seconds: float) -> None:
        """Act on what the other threads have posted. With `seconds`, only if something comes."""
        if self._take_posts(seconds):
            self._advance()

    def _take_posts(self, seconds: float) -> bool:
        if seconds:
            if not (call := self._inbox.take(seconds)):
                return False
            call()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        return True

    def _advance(self) -> None:
        if self.sender and self.receiver:
            if self._draining:
                self._draining.advance()
            self.sender.advance()
            self.receiver.advance()
            if self.receiver.quarantine.hopeless and not self.wants_restart:
                log.error("Too much memory is in quarantine: draining, to be restarted")
                self.wants_restart = True
                self.drain()
        if self.adapters:
            self.adapters.advance()
        self._publish()

    def _publish(self) -> None:
        self._routers.publish(self._measure())

    def _measure(self) -> Load:
        scheduler, receiver, rates = self._scheduler, self.receiver, self.engine.rates
        return Load(
            running=len(scheduler.seated),
            waiting=len(scheduler.waiting) + (receiver.queued if receiver else 0),
            queued_tokens=scheduler.queued_tokens(),
            pages=scheduler.memory.pages.count(),
            slots=scheduler.memory.slots.count(),
            prefilled_tokens=scheduler.prefilled_tokens,
            received_bytes=receiver.received_bytes if receiver else 0,
            accepted_jobs=self._accepted_jobs,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafting.drafted if scheduler.drafting else 0,
            accepted_tokens=scheduler.drafting.accepted if scheduler.drafting else 0,
            prefill_tokens_per_s=rates.prefill.per_second,
            prefill_fixed_s=rates.prefill.fixed_s,
            decode_step_s=rates.decode_step_s,
            link_bytes_per_s=self._mover.bytes_per_s if self._mover else 0.0,
            tiers=self._offloader.measure() if self._offloader else {},
            draining=self._draining is not None,
        )
