"""A simulated worker: an engine, and handoffs that take as long as their bytes need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from baton.cache.memory import Memory
from baton.protocol.messages import Job, Load, Output, Role, Sampling, Started, WorkerInfo
from baton.protocol.tokens import cut
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence
from baton_loadtest.simulator.engine import TOKEN, Launch, SimulatedEngine
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.tiers import SimulatedTiers

if TYPE_CHECKING:
    from baton_loadtest.simulator.cluster import Cluster

COMMIT_S = 0.001  # from the end of the last write until the receiver has heard of it


@dataclass(eq=False, slots=True)
class _Handoff:
    sequence: Sequence
    sender: "SimulatedWorker"
    receiver: "SimulatedWorker"
    arriving: Sequence | None = None  # set when it is offered
    sent: int | None = None  # pages, with those that the receiver held; None until it accepts


class SimulatedWorker:
    def __init__(self, id: str, role: Role, setup: Setup, cluster: "Cluster") -> None:
        layout = self._layout = setup.layout
        self.id = id
        self.memory = Memory(layout, setup.pages, setup.slots)
        self.scheduler = Scheduler(self.memory, setup.seats, setup.budgets[role], setup.drafting())
        self.engine = SimulatedEngine(self.scheduler, setup, cluster.clock, self._attend)
        self.info = WorkerInfo(
            id=id,
            role=role,
            pid=0,
            address=id,
            fingerprint={},
            max_model_len=setup.max_model_len,
            max_num_seqs=setup.seats,
            page_tokens=layout.page_tokens,
            page_bytes=layout.page_bytes,
            slot_bytes=layout.slot_bytes,
            prefix_caching=True,
            can_hand_off=True,
        )
        self.received_bytes = 0
        self._cluster = cluster
        self._clock = cluster.clock
        self._bytes_per_s = setup.options.link_gb_per_s * 1e9
        self._link_free_at = 0.0
        self._accepted_jobs = 0
        self._departures: list[_Handoff] = []
        self._offers: list[_Handoff] = []  # that wait for room here
        self._tiers = None
        if setup.options.kv_offloading_size:
            compute_s = self.engine.rates.prefill.seconds
            self._tiers = SimulatedTiers(
                self.scheduler, setup.options, self._clock, cluster.disk, compute_s, self._freed
            )

    def load(self) -> Load:
        scheduler, rates = self.scheduler, self.engine.rates
        return Load(
            running=len(scheduler.seated),
            waiting=len(scheduler.waiting) + len(self._offers),
            queued_tokens=scheduler.queued_tokens(),
            pages=self.memory.pages.count(),
            slots=self.memory.slots.count(),
            prefilled_tokens=scheduler.prefilled_tokens,
            received_bytes=self.received_bytes,
            accepted_jobs=self._accepted_jobs,
            preemptions=scheduler.preemptions,
            prefill_tokens_per_s=rates.prefill.per_second,
            prefill_fixed_s=rates.prefill.fixed_s,
            decode_step_s=rates.decode_step_s,
            link_bytes_per_s=self._bytes_per_s,
            tiers=self._tiers.measure() if self._tiers else {},
        )

    def generate(self, job: Job, receiver: "SimulatedWorker | None") -> None:
        self._accepted_jobs += 1
        sequence = Sequence(job, "", leaves=receiver is not None)
        self.scheduler.add(sequence)
        if receiver and job.sampling.max_tokens > 1:
            self._departures.append(_Handoff(sequence, self, receiver))
        self.engine.wake()
        self._cluster.report(self)

    def push(self, tokens: bytes, receiver: "SimulatedWorker", then: Callable[[], None]) -> None:
        """Copy the deepest resumable prefix of `tokens`, if the receiver has room for it."""
        self.scheduler.restore("", tokens, partial(self._push, tokens, receiver, then))

    def _push(self, tokens: bytes, receiver: "SimulatedWorker", then: Callable[[], None]) -> None:
        match, layout = self.memory.tree.match("", tokens), self._layout
        job = Job(
            request=f"prefix-{id(then)}",
            attempt=0,
            tokens=cut(tokens, 0, match.resume),
            prompt_len=match.resume,
            sampling=Sampling(max_tokens=1),
        )
        arriving, pages = Sequence(job, ""), layout.pages_for(match.resume)
        held = receiver._reserve(arriving) if match.resume else None
        if held is None:
            self._clock.at(self._clock.now + COMMIT_S, then)
            return
        pin = self.memory.pin(match.pages[:pages], match.slot)

        def commit() -> None:
            self.memory.release(pin)
            arriving.launched = arriving.computed = match.resume
            receiver.scheduler.end(arriving)
            for worker in (self, receiver):
                worker._freed()
            then()

        self._clock.at(self._write(receiver, pages - held, slot=True) + COMMIT_S, commit)

    def _attend(self, launch: Launch | None) -> None:
        if launch:
            self._deliver(launch)
            self._accept_offers()
        for handoff in list(self._departures):
            if handoff.arriving is None and handoff.sequence.holding:
                handoff.arriving = Sequence(handoff.sequence.job, "")
                handoff.receiver._offers.append(handoff)
                handoff.receiver._accept_offers()
            elif launch and handoff.sent is not None:
                self._stream(handoff)
        if not launch:
            self._deliver(None)
            self._cluster.report(self)

    def _deliver(self, launch: Launch | None) -> None:
        outbox, self.scheduler.outbox = self.scheduler.outbox, []
        outputs = []
        for _, item in outbox:
            if isinstance(item, Output):
                outputs.append(item)
            elif isinstance(item, Started):
                self._cluster.started(self, item)
        if launch:
            self._cluster.deliver(outputs, launch)

    def _reserve(self, arriving: Sequence) -> int | None:
        """How many of its pages this worker holds already, or None if there is no room."""
        match = self.memory.tree.match("", arriving.packed(-1))
        held = match.shared // self._layout.page_tokens
        fits = self.scheduler.reserve(arriving, len(arriving.tokens), list(match.pages[:held]))
        return held if fits else None

    def _accept_offers(self) -> None:
        offers = {each.arriving: each for each in self._offers if each.arriving}
        preemptions = self.scheduler.preemptions
        for arriving in self.scheduler.in_turn(list(offers)):
            handoff = offers[arriving]
            handoff.sent = self._reserve(arriving)
            if handoff.sent is None:
                break
            self._offers.remove(handoff)
            handoff.sender._stream(handoff)
        if self.scheduler.preemptions > preemptions:
            self.engine.wake()

    def _stream(self, handoff: _Handoff) -> None:
        sequence, sent = handoff.sequence, handoff.sent
        assert sent is not None
        if sequence.phase is Phase.PARKED:
            self._departures.remove(handoff)
            pages = self._layout.pages_for(sequence.computed) - sent
            written_at = self._write(handoff.receiver, pages, slot=True)
            self._clock.at(written_at + COMMIT_S, self._commit, handoff)
        elif (final := sequence.computed // self._layout.page_tokens) > sent:
            self._write(handoff.receiver, final - sent, slot=False)
            handoff.sent = final

    def _write(self, receiver: "SimulatedWorker", pages: int, slot: bool) -> float:
        """When it ends. A worker's writes share one link, in turn."""
        size = pages * self._layout.page_bytes + slot * self._layout.slot_bytes
        receiver.received_bytes += size
        self._link_free_at = max(self._link_free_at, self._clock.now) + size / self._bytes_per_s
        return self._link_free_at

    def _commit(self, handoff: _Handoff) -> None:
        arriving, receiver = handoff.arriving, handoff.receiver
        assert arriving
        arriving.tokens.append(TOKEN)
        receiver.scheduler.activate(arriving)
        self._cluster.adopted(receiver, arriving.job.request)
        receiver.engine.wake()
        self._cluster.report(receiver)
        self.scheduler.end(handoff.sequence)
        self._freed()

    def _freed(self) -> None:
        self._accept_offers()
        if self.scheduler.waiting or (self.scheduler.tiers and self.scheduler.tiers.holds_memory):
            self.engine.wake()
        self._cluster.report(self)
