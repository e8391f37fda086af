"""One model's Backend: it turns what its workers report into replies and new attempts."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from baton.protocol.adapters import Adapter
from baton.protocol.messages import (
    Adopted,
    CacheReset,
    Cancel,
    Checksummed,
    Claim,
    Command,
    Drain,
    Failed,
    Load,
    Notice,
    Output,
    PromptScored,
    Pushed,
    Returned,
    Started,
    Stayed,
    Update,
    WorkerInfo,
)
from baton_router.adapter_metrics import AdapterMetrics
from baton_router.adapters import Adapters
from baton_router.evacuation import RETRY_S, evacuate
from baton_router.fleet import Fleet
from baton_router.generation import Generation, GenerationError, Reply, ShuttingDown
from baton_router.metrics import Metrics
from baton_router.options import RouterOptions
from baton_router.records.record import RequestRecord
from baton_router.reply import ReplyQueue
from baton_router.requests import Requests
from baton_router.resets import Resets
from baton_router.sequence import RemoteWorker, RoutedSequence

log = logging.getLogger(__name__)

AVOID_S = 5.0  # how long placement avoids a pair of workers after a handoff between them fails


class Dispatcher:
    def __init__(self, options: RouterOptions, model: str = "", names: Sequence[str] = ()) -> None:
        """`model` is the Hub id or folder, and `names` are what requests call it."""
        self.options = options
        self.model = model
        self.names = names or (model,)
        self.name = self.names[0]
        self.fleet = Fleet()
        self.workers: dict[str, RemoteWorker] = {}
        self.metrics = Metrics(self.fleet)
        self.requests = Requests(options, self.fleet, self.workers, self.metrics)
        self.resets = Resets()
        live = self.requests.live.values()
        self.adapters = Adapters(self.names, lambda: (each.generation.adapter for each, _ in live))
        self._adapter_metrics = AdapterMetrics(self.adapters, self.requests)
        self.metrics.registry.register(self._adapter_metrics)
        self.metrics.live.set_function(self.requests.live.__len__)
        self.metrics.queued.set_function(self.requests.queued.__len__)
        self.max_model_len: int | None = None
        self._draining = False

    @property
    def ready(self) -> bool:
        return not self._draining and any(
            view.available and view.info.role == "decode" for view in self.fleet.workers.values()
        )

    @property
    def named_adapters(self) -> Mapping[str, Adapter]:
        return self.adapters.named

    def check_room(self, preparing: int, claim: Claim) -> None:
        self.requests.check_room(preparing, claim)

    def count_ignored_field(self) -> None:
        self.metrics.ignored_fields.inc()

    async def start(self, *generations: Generation, record: RequestRecord | None = None) -> Reply:
        if adapter := generations[0].adapter:
            self.adapters.keep(adapter)
            self._adapter_metrics.count_request(adapter)
        reply = self.requests.admit(generations, record or RequestRecord())
        try:
            await reply.first_token()
        except BaseException:
            reply.close()
            raise
        return reply

    def drain(self) -> None:
        """The router is stopping. What still runs after the drain's timeout gets an error."""
        log.info("stopping once %d sequences of %s finish", len(self.requests.live), self.name)
        self._draining = True
        asyncio.get_running_loop().call_later(self.options.drain_timeout, self._fail_all)

    def drain_worker(self, worker: RemoteWorker) -> None:
        worker.view.drain()
        worker.send(Drain())

    def join(
        self, info: WorkerInfo, load: Load, send: Callable[[Command], None], foreign: str = ""
    ) -> RemoteWorker:
        worker = self.workers[info.id] = RemoteWorker(self.fleet.join(info, load, foreign), send)
        log.info("%s worker %s joined from %s", info.role, info.id, info.address)
        if worker.view.foreign:
            log.error("worker %s will not be used: %s", info.id, worker.view.foreign)
            return worker
        if self.fleet.identity and not info.identity:
            log.warning("worker %s is too old to name its model, so it is used unchecked", info.id)
        for mismatch in self.fleet.mismatches(worker.view):
            log.warning("%s, so they will not be paired", mismatch)
        self._find_max_model_len()
        # Later, so that the snapshot of its cache is in the index by then.
        asyncio.get_running_loop().call_soon(self.requests.unpark)
        return worker

    def lose(self, worker: RemoteWorker, reason: str) -> None:
        view = worker.view
        worker.lost = True
        del self.workers[view.id]
        self.fleet.leave(view)
        self.adapters.lose(worker, others_remain=bool(self.fleet.workers))
        self._find_max_model_len()
        if view.draining or view.foreign or self._draining:
            log.info("%s worker %s left", view.info.role, view.id)
        else:
            log.warning("lost %s worker %s: %s", view.info.role, view.id, reason)
            self.metrics.lost_workers.inc()
        for sequence in list(worker.sequences):
            # The other end of a move may yet report that it has the sequence: a draining sender
            # exits as soon as it is acknowledged, and a migration whose target died goes on in
            # place. Starting anew at once would throw that work away.
            leaving = view.draining and worker is sequence.owner and sequence.decoding
            staying = sequence.migrating and worker is sequence.target
            if sequence.target and sequence.adopted_at is None and (leaving or staying):
                asyncio.get_running_loop().call_later(
                    self.options.worker_timeout, self._recover, sequence, worker
                )
            else:
                self._recover(sequence, worker)
        self.requests.pushes.abandon(worker)
        self.resets.abandon(worker)

    def update(self, worker: RemoteWorker, update: Update) -> None:
        now, view, live = monotonic(), worker.view, self.requests.live
        before = view.load
        view.report(update.load)
        if view.foreign:
            return
        self.metrics.count_load(view.info.role, before, update.load)
        if update.adapters:
            self.adapters.report(worker, update.adapters)
        self.fleet.apply(view, update.cache)
        for tier, events in update.tiers.items():
            self.fleet.apply(view, events, tier)
        for notice in update.notices:
            self._notice(worker, notice, now)
        for output in update.outputs:
            entry = live.get(output.request)
            if entry and entry[0].is_held_by(worker, output.attempt):
                entry[0].reached.add(worker)
                self._output(*entry, output, now)
            elif not output.finish:
                worker.send(Cancel(output.request, output.attempt))
        if update.load.stalled:
            if not before.stalled:
                log.warning("the engine of worker %s has stalled", view.id)
            for sequence in list(worker.sequences):
                self._recover(sequence, worker)
        elif view.draining:
            evacuate(worker, self.fleet, self.workers, now)
        elif before.stalled or update.adapters:
            self.requests.unpark()
        calls, worker.on_next_update = worker.on_next_update, []
        for call in calls:
            call()

    def _output(
        self, sequence: RoutedSequence, reply: ReplyQueue, output: Output, now: float
    ) -> None:
        owner, had = sequence.owner, len(sequence.generated)
        assert owner
        due = sequence.order(output)
        if not due:
            return
        if had:
            self.metrics.count_tokens(len(sequence.generated) - had, now - sequence.last_token_at)
        else:
            sequence.first_token_at = now
            self.metrics.count_first_token(sequence, now)
        sequence.last_token_at = now
        if not sequence.decoding:
            sequence.decoding, sequence.moving_since = True, now
            sequence.fingerprint = owner.view.weights
            sequence.scores_prompt = False
            self.fleet.promised.remove(owner.view.id, sequence.number)
            if not sequence.target:
                if sequence.record.awaits_handoff:  # which failed, and this attempt needs none
                    sequence.note_handoff(now)
                self.requests.dequeue(sequence)
        if goes_on := sequence.ends_early and due[-1].finish == "length":
            due[-1].finish = None
        for output in due:
            reply.put(sequence, output)
        if goes_on:
            self.requests.restart(sequence)
        elif output.finish:
            if output.finish == "stop" and sequence.owner and not sequence.target:
                self.requests.presume_cached(sequence, sequence.owner)
            self.requests.end(sequence, cancel=False)
        elif reply.overflows:
            self.requests.release(sequence)
            self.requests.dequeue(sequence)
            reply.pause(sequence)
            self.metrics.resumes.labels("slow_client").inc()

    def _notice(self, worker: RemoteWorker, notice: Notice, now: float) -> None:
        if isinstance(notice, Pushed):
            self.requests.pushes.finish(notice.id, notice.ok)
            return
        if isinstance(notice, CacheReset):
            self.resets.finish(notice.id, notice.ok)
            return
        assert not isinstance(notice, Checksummed), "a router asks for no checksum"
        entry = self.requests.live.get(notice.request)
        if not entry or not entry[0].is_held_by(worker, notice.attempt):
            if isinstance(notice, Started | Adopted | Stayed):
                worker.send(Cancel(notice.request, notice.attempt))
            return
        sequence, reply = entry
        sequence.reached.add(worker)
        match notice:
            case Started():
                worker.view.release(sequence.number)
                sequence.started_at = now
                if reply.begin(sequence, notice.cached_tokens):
                    self.metrics.count_prompt(sequence, notice.cached_tokens)
            case PromptScored():
                reply.prompt_logprobs[sequence.prompt] = notice.logprobs
            case Adopted() if worker is sequence.target:
                self.metrics.count_move(sequence, now)
                if not sequence.migrating:
                    sequence.note_handoff(now)
                self.requests.dequeue(sequence)
                sequence.adopt(notice.position)
                if sequence.owner and sequence.owner.lost:
                    self._recover(sequence, sequence.owner)
            case Stayed() if sequence.migrating:
                sequence.log(f"stays on {worker.view.id}: {notice.reason}")
                self.metrics.migrations.labels("failed").inc()
                self._cut_off(sequence)
                if sequence.adopted_at is None:
                    sequence.stay()
                    sequence.migrate_after = now + RETRY_S
                else:  # the acknowledgement was lost, and both workers run it
                    self._resume(sequence, "handoff", notice.reason)
            case Returned() if notice.cause == "draining" or _target_drains(sequence):
                self._resume(sequence, "draining", notice.reason)
            case Returned():
                self.metrics.handoffs.labels("failed").inc()
                self._cut_off(sequence)
                # A link that failed once may fail each time, and a local prefill needs none.
                sequence.may_hand_off = False
                self._resume(sequence, "handoff", notice.reason)
            case Failed(overloaded=True):
                self.requests.fail(sequence, GenerationError(429, notice.reason, retry_after_s=1))
            case Failed():
                error = GenerationError(400 if notice.bad_request else 500, notice.reason)
                self.requests.fail(sequence, error)

    def _recover(self, sequence: RoutedSequence, worker: RemoteWorker) -> None:
        """Resume a sequence elsewhere if it still depends on a worker that is lost or stalled."""
        if sequence not in worker.sequences:
            return
        if not worker.view.draining:
            sequence.blame(worker)
        if sequence.losses > self.options.max_retries:
            message = f"{sequence.losses} workers were lost while they served this request."
            self.requests.fail(sequence, GenerationError(500, message))
        else:
            self._resume(sequence, "lost_worker", f"worker {worker.view.id} is gone")

    def _resume(self, sequence: RoutedSequence, cause: str, reason: str) -> None:
        sequence.log(f"resumes at token {sequence.position}: {reason}")
        self.metrics.resumes.labels(cause).inc()
        sequence.record.resumes += 1
        self.requests.restart(sequence)

    def _cut_off(self, sequence: RoutedSequence) -> None:
        if sequence.owner and sequence.target:
            cut_off, peer = sequence.owner.view.cut_off, sequence.target.view.id
            if peer not in cut_off:
                cut_off.add(peer)
                asyncio.get_running_loop().call_later(AVOID_S, cut_off.discard, peer)

    def _find_max_model_len(self) -> None:
        limits = [view.info.max_model_len for view in self.fleet.workers.values()]
        self.max_model_len = min(limits, default=self.max_model_len)

    def _fail_all(self) -> None:
        for sequence, _ in list(self.requests.live.values()):
            self.requests.fail(sequence, ShuttingDown())


def _target_drains(sequence: RoutedSequence) -> bool:
    return sequence.target is not None and sequence.target.view.draining
