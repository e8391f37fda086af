"""The life of a request in the router: admitted, placed, placed again after a fault, and ended.

It gives the workers their commands. What they answer is for `dispatch`.
"""

import asyncio
import logging
import math
import secrets
from collections.abc import Sequence
from functools import partial
from itertools import chain, count, repeat
from time import monotonic

from baton.protocol.messages import Claim, Generate
from baton.protocol.tokens import cut
from baton_router.admission import has_room
from baton_router.fleet import Fleet
from baton_router.generation import Generation, GenerationError
from baton_router.metrics import Metrics
from baton_router.options import RouterOptions
from baton_router.placement import Demand, Placement, Placer
from baton_router.pushes import Pushes
from baton_router.records.record import Placed, Reason, RequestRecord
from baton_router.reply import ReplyQueue
from baton_router.sequence import RemoteWorker, RoutedSequence

MAX_RETRY_AFTER_S = 30
QUEUE_SHARE = 4  # one request's choices fill at most one part in this many of the queue
PRESUMED_S = 1.0  # longer than a step


class Requests:
    def __init__(
        self,
        options: RouterOptions,
        fleet: Fleet,
        workers: dict[str, RemoteWorker],
        metrics: Metrics,
    ) -> None:
        self.router = secrets.token_hex(4)
        self.live: dict[str, tuple[RoutedSequence, ReplyQueue]] = {}
        # Those not yet decoding on a decode worker, oldest first.
        self.queued: dict[RoutedSequence, None] = {}
        self.pushes = Pushes(metrics)
        self._options = options
        self._fleet = fleet
        self._workers = workers
        self._metrics = metrics
        self._placer = Placer(fleet, options.routing_policy, options.local_prefill_tokens)
        self._parked: dict[RoutedSequence, asyncio.TimerHandle] = {}  # for want of a decode worker
        self._numbers = count(1)
        self._due: set[ReplyQueue] = set()  # whose next choices are about to be placed

    def check_room(self, preparing: int, claim: Claim) -> None:
        limit, waiting = self._options.max_queued_requests, len(self.queued) + preparing
        if waiting < limit:
            return
        # Whose the preparing ones are is not known, unless everyone is one tenant.
        own = repeat(claim, 0 if claim.tenant else preparing)
        if not has_room(claim, chain((each.generation.claim for each in self.queued), own), limit):
            self._metrics.count_request("shed")
            waited_s = monotonic() - next(iter(self.queued)).queued_at if self.queued else 0
            message = f"The server is overloaded: {waiting} requests are waiting."
            raise GenerationError(429, message, min(max(math.ceil(waited_s), 1), MAX_RETRY_AFTER_S))

    def admit(self, generations: Sequence[Generation], record: RequestRecord) -> ReplyQueue:
        """A request is admitted whole or not at all, however many choices it has."""
        if generations[0].progress is None:
            self.check_room(0, generations[0].claim)
        choices = [generation for generation in generations for _ in range(generation.n)]
        group = secrets.token_hex(8) if len(choices) > 1 else ""
        sequences = [
            RoutedSequence(self.router, next(self._numbers), generation, index, group, record)
            for index, generation in enumerate(choices)
        ]
        reply = ReplyQueue(sequences, self.end, self.restart, self._metrics.count_request)
        for sequence in sequences:
            self.live[sequence.id] = (sequence, reply)
            if sequence.inherited:
                sequence.first_token_at = sequence.last_token_at = monotonic()
                self._metrics.resumes.labels("lost_router").inc()
        try:
            self._place_next(reply)
        except BaseException:
            reply.close()
            raise
        return reply

    def dequeue(self, sequence: RoutedSequence) -> None:
        """It no longer waits to begin decoding, so another choice of its request may."""
        self.queued.pop(sequence, None)
        reply = self.live[sequence.id][1]
        reply.turns.dequeue(sequence)
        if reply.turns.has_backlog and reply not in self._due:
            # Later, so that choices that end in one step are replaced together.
            self._due.add(reply)
            asyncio.get_running_loop().call_soon(self._place_due, reply)

    def restart(self, sequence: RoutedSequence) -> None:
        """Start another attempt from the tokens so far. It is never shed."""
        self.release(sequence)
        self._place([sequence])

    def release(self, sequence: RoutedSequence, *, cancel: bool = True) -> None:
        """Take the sequence off its workers."""
        if sequence.owner:
            self._fleet.promised.remove(sequence.owner.view.id, sequence.number)
            sequence.release(cancel=cancel)

    def end(self, sequence: RoutedSequence, *, cancel: bool = True) -> None:
        self.release(sequence, cancel=cancel)
        self.dequeue(sequence)
        self.live.pop(sequence.id)[1].turns.end(sequence)
        if deadline := self._parked.pop(sequence, None):
            deadline.cancel()
        if len(sequence.generated) > 1 and not sequence.inherited:
            decoding_s = sequence.last_token_at - sequence.first_token_at
            self._metrics.tpot.observe(decoding_s / (len(sequence.generated) - 1))

    def presume_cached(self, sequence: RoutedSequence, worker: RemoteWorker) -> None:
        """File the checkpoint at a reply's end, until the worker has had time to report it.

        After a stop token the worker files it a step later, and an agent may be back before that.
        """
        if worker.view.info.prefix_caching:
            cached, key = self._fleet.cached, (worker.view.id, -sequence.number)
            cached.add(*key, sequence.generation.namespace, sequence.tokens)
            asyncio.get_running_loop().call_later(PRESUMED_S, cached.remove, *key)

    def fail(self, sequence: RoutedSequence, error: GenerationError) -> None:
        """End the sequence and the other choices of its reply."""
        if sequence.id in self.live:
            sequence.log(f"fails with {error.status}: {error}", logging.WARNING)
            self.live[sequence.id][1].fail(error)

    def unpark(self) -> None:
        """A worker has become available."""
        for sequence in list(self._parked):
            self._place([sequence])

    def _place_due(self, reply: ReplyQueue) -> None:
        self._due.remove(reply)
        try:
            self._place_next(reply)
        except Exception:
            reply.fail(GenerationError(500, "The router failed to place a choice: see its log."))
            raise

    def _place_next(self, reply: ReplyQueue) -> None:
        options, now = self._options, monotonic()
        decoders = sum(len(group.decode) for group in self._fleet.groups.values())
        most_begun = options.max_running_choices * max(decoders, 1)
        most_queued = min(options.max_running_choices, options.max_queued_requests // QUEUE_SHARE)
        for sequences in reply.turns.take(most_begun, max(most_queued, 1)):
            for sequence in sequences:
                sequence.queued_at = now
                self.queued[sequence] = None
            self._place(sequences)

    def _place(self, sequences: list[RoutedSequence]) -> None:
        first = sequences[0]
        demand = Demand(
            first.tokens,
            first.generation.sampling.max_tokens - len(first.generated),
            n=len(sequences),
            salt=first.generation.namespace,
            use_cache=not first.scores_prompt,
            may_hand_off=first.may_hand_off,
            fingerprint=first.fingerprint,
            features=first.required_features,
        )
        if placement := self._placer.place(demand):
            self._carry_out(placement, demand, sequences)
            return
        for sequence in sequences:
            if sequence not in self._parked:
                self._parked[sequence] = asyncio.get_running_loop().call_later(
                    self._options.no_worker_timeout, self._give_up, sequence
                )

    def _carry_out(
        self, placement: Placement, demand: Demand, sequences: list[RoutedSequence]
    ) -> None:
        first = sequences[0]
        owner = self._workers[placement.prefill.id]
        target = (
            None if placement.decode is placement.prefill else self._workers[placement.decode.id]
        )
        self._metrics.placements.labels("handoff" if target else "local").inc()
        if first.index == 0 and len(first.generated) == first.inherited:
            first.record.placed = self._explain(placement)
            reply = self.live[first.id][1]
            reply.decode_id, reply.prefill_id = (
                placement.decode.id,
                placement.prefill.id if target else None,
            )
        for sequence in sequences:
            if deadline := self._parked.pop(sequence, None):
                deadline.cancel()
            sequence.page_depth = placement.page_depth
            sequence.assign(
                owner, target, first.position - placement.depth if sequence is first else 1
            )
        if demand.use_cache and placement.prefill.info.prefix_caching:
            self._fleet.promised.add(placement.prefill.id, first.number, demand.salt, demand.tokens)

        peer = placement.decode.peer if target else None
        limit = min(placement.prefill.info.max_model_len, placement.decode.info.max_model_len)
        commands = [(each, Generate(each.job(placement.branch, limit), peer)) for each in sequences]
        prefix = cut(demand.tokens, 0, placement.depth)
        if placement.push_from:
            donor = self._workers[placement.push_from.id]
            first.record.workers[donor.view.id] = None
            self.pushes.start(donor, owner, prefix, demand.salt, placement.push_s)
        send = partial(_send, owner, commands)
        if first.excused:
            send = partial(_send_once_alive, owner, target, commands)
        if placement.push_from or placement.follows:
            self.pushes.after(owner, prefix, demand.salt, send)
        else:
            send()

    def _explain(self, placement: Placement) -> Placed:
        """Call it before the workers' loads count the request."""
        reason: Reason = "least_load"
        if self._options.routing_policy == "round-robin":
            reason = "rotation"
        elif placement.push_from:
            reason = "pushed_prefix"
        elif placement.depth:
            reason = "prefix_in_progress" if placement.follows else "cached_prefix"
        elif sum(view.available for view in self._fleet.workers.values()) == 1:
            reason = "only_choice"
        prefill, decode = placement.prefill, placement.decode
        return Placed(
            reason, prefill.id, decode.id, placement.depth, prefill.queued_tokens, decode.sequences
        )

    def _give_up(self, sequence: RoutedSequence) -> None:
        kind = " with the weights that this reply began on" if sequence.fingerprint else ""
        waited_s = self._options.no_worker_timeout
        message = f"No decode worker{kind} became available within {waited_s:g} s."
        views = self._fleet.workers.values()
        names = {name for view in views for name in sequence.required_features - view.features}
        if (adapter := sequence.generation.adapter) and sequence.needs_adapter <= names:
            message += f" Some do not hold the adapter {adapter.name}: /admin/workers says why."
        if names := names - sequence.needs_adapter:
            message += f" Some workers are too old for {', '.join(sorted(names))}: upgrade them."
        self.fail(sequence, GenerationError(503, message, retry_after_s=5))


def _send(worker: RemoteWorker, commands: list[tuple[RoutedSequence, Generate]]) -> None:
    for sequence, command in commands:
        if sequence.attempt == command.job.attempt:  # it may have ended while it waited for a push
            worker.send(command)
            worker.view.sent(sequence.number)


def _send_once_alive(
    owner: RemoteWorker,
    target: RemoteWorker | None,
    commands: list[tuple[RoutedSequence, Generate]],
) -> None:
    """Send once each of the workers has been heard from again. `RoutedSequence.blame` says why."""
    workers = {owner, target or owner}
    silent = workers.copy()

    def heard(worker: RemoteWorker) -> None:
        silent.remove(worker)
        if not silent:
            for sequence, command in commands:
                if sequence.attempt == command.job.attempt:
                    sequence.reached |= workers
            _send(owner, commands)

    for worker in workers:
        worker.on_next_update.append(partial(heard, worker))
