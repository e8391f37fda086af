"""A simulated fleet with its router and its clients. Placement is the production router's."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count as counter

import numpy as np

from baton.errors import SetupError
from baton.protocol.messages import Claim, Job, Output, Role, Sampling, Started
from baton.protocol.tokens import TOKEN_BYTES, count, cut, shared_length
from baton_loadtest.dialogue import Author, TokenDialogue
from baton_loadtest.record import Record
from baton_loadtest.simulator.engine import TOKEN, Launch
from baton_loadtest.simulator.events import Clock
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.tiers import SimulatedDisk
from baton_loadtest.simulator.worker import SimulatedWorker
from baton_loadtest.workload import Conversation, Turn, Workload
from baton_router.fleet import Fleet, WorkerView
from baton_router.placement import Demand, Placer

Then = Callable[[], None]


@dataclass(frozen=True, slots=True)
class _Tenant:
    workload: Workload
    claim: Claim
    author: Author
    records: list[Record]

    @property
    def deadline(self) -> float:
        return self.workload.options.duration or float("inf")


@dataclass(eq=False, slots=True)
class _Request:
    number: int
    record: Record
    ended: Callable[[], None]
    owner: WorkerView
    target: WorkerView | None


class Cluster:
    """Workers may be added and drained between calls of `run_until`."""

    def __init__(
        self,
        setup: Setup,
        workload: Workload,
        prefill: int,
        decode: int,
        claim: Claim | None = None,
    ) -> None:
        self.clock = Clock()
        self.workers: dict[str, SimulatedWorker] = {}
        self.handoffs = self.pushes = 0
        self._setup = setup
        self._fleet = Fleet()
        options = setup.options
        self.disk = None
        if options.disk_cache_size:
            self.disk = SimulatedDisk(setup.layout, options, self.clock)
        self._placer = Placer(self._fleet, options.routing_policy, options.local_prefill_tokens)
        self._numbers = counter(1)
        self._authors = ("simulated" + "+" * number for number in counter())
        self._requests: dict[str, _Request] = {}
        self._pushes: dict[str, list[tuple[bytes, list[Callable[[], None]]]]] = {}  # by receiver
        for _ in range(prefill):
            self.add_worker("prefill")
        for _ in range(decode):
            self.add_worker("decode")
        self.records = self.offer(workload, claim or Claim())

    def offer(self, workload: Workload, claim: Claim) -> list[Record]:
        """Add clients, before the run. Returns their requests' records, which fill as it goes.

        A record's `ended` is 0 until its request has ended.
        """
        tenant = _Tenant(workload, claim, Author(next(self._authors)), [])
        conversations = iter(workload)
        for _ in range(min(workload.clients, workload.limit or workload.clients)):
            self.clock.at(0, self._next_in_turn, tenant, conversations)
        if not workload.clients:
            self._next_on_time(tenant, conversations)
        return tenant.records

    def add_worker(self, role: Role) -> SimulatedWorker:
        worker = SimulatedWorker(f"{role}-{next(self._numbers)}", role, self._setup, self)
        self.workers[worker.id] = worker
        self._fleet.join(worker.info, worker.load())
        return worker

    def drain(self, worker: SimulatedWorker) -> None:
        """It takes nothing new, and leaves `workers` once its sequences have ended."""
        self._fleet.workers[worker.id].drain()
        self.report(worker)

    def run_until(self, time: float = float("inf")) -> None:
        self.clock.run_until(time)
        assert not (self.clock.idle and self._requests), "the simulated fleet is deadlocked"

    # What workers tell the router.

    def report(self, worker: SimulatedWorker) -> None:
        if not (view := self._fleet.workers.get(worker.id)):
            return
        view.report(worker.load())
        self._fleet.apply(view, worker.memory.tree.take_events())
        for tier, tree in worker.scheduler.tiers.trees.items() if worker.scheduler.tiers else ():
            self._fleet.apply(view, tree.take_events(), tier)
        if view.draining and not view.sequences:
            self._fleet.leave(view)
            del self.workers[worker.id]

    def started(self, worker: SimulatedWorker, notice: Started) -> None:
        self._requests[notice.request].record.cached_tokens = notice.cached_tokens

    def adopted(self, worker: SimulatedWorker, request: str) -> None:
        self._fleet.workers[worker.id].release(self._requests[request].number)

    def deliver(self, outputs: list[Output], launch: Launch) -> None:
        """Each output has the tokens of the last of `launch.steps`."""
        now, steps = self.clock.now, launch.steps
        for output in outputs:
            request = self._requests[output.request]
            record = request.record
            if record.first is None:
                self._fleet.promised.remove(request.owner.id, request.number)
            if steps > 1 and record.last < launch.start:  # its first gap was longer than the rest
                record.heard(launch.start + launch.step_s)
                record.heard(now, steps - 1)
            else:
                record.heard(now, steps)
            if output.finish:
                record.ended = now
                record.output_tokens = output.position + len(output.tokens) - record.prompt_tokens
                if request.target:
                    request.target.release(request.number)
                del self._requests[output.request]
                request.ended()

    # The clients.

    def _next_on_time(self, tenant: _Tenant, conversations: Iterator[Conversation]) -> None:
        if conversation := next(conversations, None):
            self.clock.at(conversation.at, self._converse, tenant, conversation, lambda: None)
            self.clock.at(conversation.at, self._next_on_time, tenant, conversations)

    def _next_in_turn(self, tenant: _Tenant, conversations: Iterator[Conversation]) -> None:
        if self.clock.now < tenant.deadline and (conversation := next(conversations, None)):
            self._converse(tenant, conversation, partial(self._next_in_turn, tenant, conversations))

    def _converse(self, tenant: _Tenant, conversation: Conversation, then: Then) -> None:
        dialogue = TokenDialogue(tenant.author, conversation, tenant.workload.keeps_replies)
        self._ask(tenant, dialogue, conversation.turns, then)

    def _ask(self, tenant: _Tenant, dialogue: TokenDialogue, turns: list[Turn], then: Then) -> None:
        turn, now = turns[0], self.clock.now
        tokens = _as_tokens(turn) if turn.body else dialogue.ask(turn).tobytes()
        tenant.records.append(record := Record(now, now, prompt_tokens=count(tokens)))
        ended = partial(self._go_on, tenant, dialogue, turns, then)
        placed_at = now + self._setup.timing.request_s(count(tokens))
        arguments = tenant.claim, tokens, turn.output_tokens, record, ended
        self.clock.at(placed_at, self._place, *arguments)

    def _go_on(
        self, tenant: _Tenant, dialogue: TokenDialogue, turns: list[Turn], then: Then
    ) -> None:
        if len(turns) > 1 and (due := self.clock.now + turns[1].think_s) <= tenant.deadline:
            dialogue.hear(turns[0], [TOKEN] * turns[0].output_tokens)
            self.clock.at(due, self._ask, tenant, dialogue, turns[1:], then)
        else:
            self.clock.at(self.clock.now, then)

    # The router.

    def _place(
        self, claim: Claim, tokens: bytes, max_tokens: int, record: Record, ended: Then
    ) -> None:
        length, limit = count(tokens), self._setup.max_model_len
        if length + max_tokens > limit:
            raise SetupError(
                f"A request has {length + max_tokens} tokens, and a worker takes {limit}: "
                "lower --length-scale, or raise --kv-cache-tokens or the profile's limit."
            )
        if not (placement := self._placer.place(Demand(tokens, max_tokens))):
            record.error, record.ended = "no decode worker", self.clock.now
            ended()
            return
        number, owner = next(self._numbers), placement.prefill
        target = None if placement.decode is owner else placement.decode
        job = Job(
            request=str(number),
            attempt=0,
            tokens=tokens,
            prompt_len=length,
            sampling=Sampling(max_tokens=max_tokens),
            hints=(placement.branch,) if placement.branch else (),
            claim=claim,
        )
        self._requests[job.request] = _Request(number, record, ended, owner, target)
        owner.add_pending(number, prefill=length - placement.depth, tokens=length)
        if target:
            self.handoffs += 1
            target.add_pending(number, prefill=0, tokens=length)
        self._fleet.promised.add(owner.id, number, "", tokens)

        worker, receiver = self.workers[owner.id], self.workers[target.id] if target else None

        def send() -> None:
            owner.sent(number)
            worker.generate(job, receiver)

        prefix = cut(tokens, 0, placement.depth)
        if placement.push_from:
            self._push(self.workers[placement.push_from.id], worker, prefix)
        pushes = self._pushes.get(owner.id, []) if placement.push_from or placement.follows else []
        best = max(pushes, key=lambda push: shared_length(push[0], prefix), default=None)
        if best and shared_length(best[0], prefix):
            best[1].append(send)
        else:
            send()

    def _push(self, donor: SimulatedWorker, receiver: SimulatedWorker, prefix: bytes) -> None:
        self.pushes += 1
        pushes, waiting = self._pushes.setdefault(receiver.id, []), list[Callable[[], None]]()
        pushes.append((prefix, waiting))

        def pushed() -> None:
            pushes[:] = [push for push in pushes if push[1] is not waiting]
            for send in waiting:
                send()

        donor.push(prefix, receiver, pushed)


def _as_tokens(turn: Turn) -> bytes:
    """With no tokenizer, four bytes of text make a token, which keeps shared prefixes shared."""
    assert turn.body
    prompt = turn.body.get("prompt")
    if isinstance(prompt, list):
        return np.array(prompt).astype(np.int32).tobytes()
    text = prompt or json.dumps([turn.body.get("tools"), turn.body["messages"]], ensure_ascii=False)
    data = text.encode(errors="replace")
    return data + bytes(-len(data) % TOKEN_BYTES)
