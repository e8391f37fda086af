"""Drives tree, pools and scheduler as a worker does, through whatever may happen to them."""

import os
import random
from collections import Counter, defaultdict
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.cache.memory import Memory
from baton.protocol.messages import Cached, Failed, Job, Output, Sampling, Started
from baton.protocol.tokens import pack, unpack
from baton.scheduler.drafters import HeadDrafter, Lookup
from baton.scheduler.drafting import Drafting
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence
from baton_router.index import PrefixIndex
from tests.scheduler.device import LAYOUTS, VOCAB, Device, advance, next_token, states

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 100))
STOP = 0
MAX_TURNS = 20_000


def reference(job):
    tokens = list(unpack(job.tokens))
    state = states(job.salt, tuple(tokens))[-1]
    while len(tokens) - job.prompt_len < job.sampling.max_tokens:
        tokens.append(next_token(state))
        state = advance(state, tokens[-1])
        if tokens[-1] in job.sampling.stop_tokens:
            break
    return tokens


class World:
    """A worker without sockets. Each public method is one thing that can happen to it."""

    def __init__(self, layout, pages, slots, seats, budget, caching, seen, drafting=None):
        self.memory = Memory(layout, pages, slots, caching)
        self.tree = self.memory.tree
        self.scheduler = Scheduler(self.memory, seats, budget, drafting)
        self.device = Device(self.memory)
        self.seen = seen
        self.room = pages * layout.page_tokens
        self.texts = [[]]
        self.told = {}  # by request: the tokens that its router has
        self.started = Counter()
        self.sequences = {}
        self.cut_short = set()
        self.spoiled = set()
        self.arriving = {}  # the number of pages that each shares with the cache
        self.exposed = []
        self.pushes = []
        self.mirror = {}
        self.index = PrefixIndex()
        self.names = map(str, count())
        self.planned = False

    def _job(self, rng, like=None):
        """Most prompts go on from part or all of a cached prefix, or of an earlier reply."""
        cached = [list(unpack(each.tokens())) for each in self.tree.checkpoints.values()]
        text = rng.choice(cached if cached and rng.random() < 0.5 else self.texts)
        cut = rng.choice([len(text), max(len(text) - 4, 0), rng.randint(0, len(text)), 64, 128])
        fresh = rng.choices(range(VOCAB), k=rng.choice([0, 1, 9, 40, 63, 130]))
        max_tokens = rng.choice([1, 2, 3, 9, 30, 70, 100, 100])
        prompt = text[:cut] + fresh or [1]
        if rng.random() < 0.4:  # so that the reply soon needs another page
            prompt += [2] * ((rng.randint(-6, 1) - len(prompt)) % self.memory.layout.page_tokens)
        del prompt[self.room - max_tokens :]
        stops = rng.choice([(), (), (STOP,)])
        scored = rng.choice([None] * 15 + [0])
        job = Job(
            request=next(self.names),
            attempt=0,
            tokens=like.tokens if like else pack(prompt),
            prompt_len=like.prompt_len if like else len(prompt),
            sampling=like.sampling
            if like
            else Sampling(max_tokens=max_tokens, stop_tokens=stops, prompt_logprobs=scored),
            salt=like.salt if like else rng.choice(["", "", "", "", "tenant"]),
            hints=tuple(sorted(rng.randint(1, len(prompt)) for _ in range(rng.randint(0, 4)))),
        )
        self.texts.append(reference(job))
        return job

    def _track(self, sequence):
        self.sequences[sequence.job.request] = sequence
        self.told[sequence.job.request] = list(sequence.tokens)
        return sequence

    def _pick(self, rng, *phases):
        found = [each for each in self.scheduler.sequences.values() if each.phase in phases]
        return rng.choice(found) if found else None

    def admit(self, rng):
        sequence = Sequence(self._job(rng), "router", leaves=rng.random() < 0.15)
        self.scheduler.add(self._track(sequence))

    def fork(self, rng):
        job = self._job(rng)
        for each in [job, *(self._job(rng, like=job) for _ in range(rng.randint(1, 3)))]:
            self.scheduler.add(self._track(Sequence(each, "router")))

    def cancel(self, rng):
        if sequence := self._pick(rng, Phase.WAITING, Phase.RUNNING, Phase.PARKED):
            self.seen["cancelled in flight"] += sequence.in_flight
            self.cut_short.add(sequence)
            self.scheduler.end(sequence)

    def spoil(self, rng):
        if sequence := self._pick(rng, Phase.RUNNING):
            self.spoiled.add(sequence)

    def evict(self, rng):
        if self.tree.checkpoints:
            self.tree.evict(rng.choice(list(self.tree.checkpoints.values())))

    def park(self, rng):
        sequence = self._pick(rng, Phase.RUNNING)
        if sequence and not sequence.leaves and sequence.launched >= sequence.prefill_end:
            sequence.phase = Phase.PARKED

    def depart(self, rng):
        """What a parked sequence would send must be exact, once it is settled."""
        sequence = self._pick(rng, Phase.PARKED)
        if not sequence or sequence.in_flight:
            return
        self.scheduler.settle(sequence)
        holding = sequence.holding
        if self.scheduler.is_settled(holding.slot):
            self.seen["departures"] += 1
            self.device.check_state(
                sequence.job.salt, sequence.tokens[:-1], holding.pages, holding.slot
            )
            if sequence.leaves or rng.random() < 0.5:
                self.cut_short.add(sequence)
                self.scheduler.end(sequence)
            else:
                sequence.phase = Phase.RUNNING

    def reserve(self, rng):
        job = self._job(rng)
        longest = max(self.tree.checkpoints.values(), key=lambda each: each.node.end, default=None)
        if longest and rng.random() < 0.5:  # or hardly any would share one of the larger pages
            prompt = [*unpack(longest.tokens()), 1, 2][: self.room - job.sampling.max_tokens]
            job = replace(job, tokens=pack(prompt), prompt_len=len(prompt), salt=longest.salt)
            job = replace(job, hints=())
        sequence = Sequence(job, "router")
        match = self.tree.match(sequence.job.salt, sequence.packed(-1))
        held = match.shared // self.memory.layout.page_tokens
        if self.scheduler.reserve(sequence, len(sequence.tokens), list(match.pages[:held])):
            # The peer writes at once, whatever steps are in flight.
            truth = states(sequence.job.salt, tuple(sequence.tokens))
            holding, start = sequence.holding, held * self.memory.layout.page_tokens
            self.device.write_pages(holding.pages, truth, start)
            self.device.slots[holding.slot] = truth[-1]
            self.arriving[sequence] = held
            self.seen["arrivals that share pages"] += held > 0

    def commit(self, rng):
        if not (sequence := self._pick(rng, Phase.ARRIVING)):
            return
        del self.arriving[sequence]
        tokens = reference(sequence.job)
        if len(tokens) < len(sequence.tokens) + 2 or rng.random() < 0.3:  # a prefix for the cache
            sequence.launched = sequence.computed = len(sequence.tokens)
            self.scheduler.end(sequence)
        else:
            sequence.tokens.append(tokens[len(sequence.tokens)])
            self.scheduler.activate(self._track(sequence))
            self.started[sequence.job.request] = 1

    def abandon(self, rng):
        if sequence := self._pick(rng, Phase.ARRIVING):
            holding = self.scheduler.unseat(sequence)
            self.scheduler.end(sequence)
            self.exposed.append(self.memory.quarantine(holding, self.arriving.pop(sequence)))

    def lift(self, rng):
        if self.exposed:
            self.memory.lift_quarantine(self.exposed.pop())

    def push(self, rng):
        text = rng.choice(self.texts)
        match = self.tree.match("", pack(text))
        if match.resume:
            pages = match.pages[: self.memory.layout.pages_for(match.resume)]
            self.pushes.append((text[: match.resume], self.memory.pin(pages, match.slot)))

    def pushed(self, rng):
        if self.pushes and self.scheduler.is_settled(self.pushes[0][1].slot):
            tokens, holding = self.pushes.pop(0)
            self.device.check_state("", tokens, holding.pages, holding.slot)
            self.memory.release(holding)

    def crowd(self, rng):
        """Several short prompts with long replies, which outgrow the pool together."""
        for _ in range(3):
            job, size = self._job(rng), self.memory.layout.page_tokens
            tokens = (job.tokens * size)[: len(pack([0])) * (size - rng.randint(0, 9))]
            sampling = Sampling(max_tokens=min(size + 20, self.room - size))
            job = replace(job, tokens=tokens, prompt_len=len(unpack(tokens)), sampling=sampling)
            self.scheduler.add(self._track(Sequence(job, "router")))
        for _ in range(2 * size - rng.randint(0, 20)):
            self._half_turn()

    def run(self, rng):
        for _ in range(rng.choice([1, 1, 2, 3, 8, 20, 60])):
            self._half_turn()

    def _half_turn(self):
        """The engine launches a step and then confirms the one before. Commands come between."""
        queue = self.device.queue
        if not self.planned:
            self.awaited = len(queue)
            if step := self.scheduler.plan():
                assert step.prefill_tokens <= self.scheduler.max_prefill_tokens
                self.device.launch(step)
                self.seen["page copies"] += len(step.page_copies)
                self.seen["followers"] += any(each.awaits for each in self.scheduler.waiting)
        elif self.awaited:
            self.scheduler.confirm(*self.device.finish(self.spoiled))
        self.planned = not self.planned

    def check(self):
        self._read_outbox()
        self._check_events()
        self._check_ledgers()
        ranked = sorted(self.tree.checkpoints.values(), key=lambda each: (each.retention, each.id))
        assert list(self.tree._ranked) == [each.id for each in ranked]
        assert list(self.tree._leaves) == [each.id for each in ranked if not each.node.children]
        for checkpoint in ranked:
            tokens = checkpoint.tokens()
            match = self.tree.match(checkpoint.salt, tokens)
            assert match.resume == checkpoint.node.end
            assert match.checkpoint is checkpoint
            settled = self.scheduler.is_settled(checkpoint.slot)
            self.device.check_state(
                checkpoint.salt, unpack(tokens), match.pages, checkpoint.slot, settled
            )

    def _read_outbox(self):
        for _, item in self.scheduler.outbox:
            told = self.told[item.request]
            match item:
                case Started():
                    self.started[item.request] += 1
                    self.seen["hits"] += item.cached_tokens > 0
                    assert item.cached_tokens < len(told)
                case Output():
                    assert self.started[item.request] == 1
                    assert item.position == len(told)
                    told += item.tokens
                    wanted = reference(self.sequences[item.request].job) if item.finish else told
                    assert told == wanted
                case Failed():
                    self.seen["failures"] += 1
                    assert self.sequences[item.request] in self.spoiled
                    self.cut_short.add(self.sequences[item.request])
        self.scheduler.outbox.clear()

    def _check_events(self):
        for event in self.tree.events:
            if isinstance(event, Cached):
                self.index.add("w", event.id, event.salt, event.tokens, event.base)
            else:
                self.index.remove("w", event.id)
        wanted = {id: (each.salt, each.tokens()) for id, each in self.tree.checkpoints.items()}
        assert replay(self.tree.events, self.mirror) == wanted
        assert replay(self.tree.snapshot(), {}) == wanted
        self.tree.events.clear()
        probe = pack(self.texts[-1])
        ours, routers = self.tree.match("", probe), self.index.match("", probe)
        assert routers.pages.get("w", 0) == ours.shared
        if self.memory.layout.slot:
            assert routers.checkpoints.get("w", 0) == ours.resume

    def _check_ledgers(self):
        scheduler = self.scheduler
        steps = [launch["step"] for launch in self.device.queue] + [scheduler._next]
        holdings = [each.holding for each in scheduler.seated] + self.exposed
        holdings += [each.resumes_from for each in scheduler.seated if each.resumes_from]
        holdings += [pin for step in steps for pin in step.pins] + [pin for _, pin in self.pushes]
        holdings += self.other_holdings()
        checkpoints = self.tree.checkpoints.values()
        nodes = {node for each in checkpoints for node in each.node.lineage()}
        for node in nodes:
            assert node.checkpoint or len(node.children) > 1
            assert set(node.children.values()) <= nodes, "pages are kept that nothing can reach"
        pages = [page for each in holdings for page in each.pages]
        slots = [slot for each in holdings for slot in each.slots]
        held_pages = {page for node in nodes for page in node.pages}
        held_slots = {each.slot for each in checkpoints} - {0}
        for ledger, used, held in (
            (self.memory.pages, pages, held_pages),
            (self.memory.slots, slots, held_slots),
        ):
            assert {id: n for id, n in enumerate(ledger.users) if n} == Counter(used)
            assert ledger.cached == len(held - set(used))
            assert ledger.free == ledger.total - len(held | set(used))
        assert not held_slots & {each.holding.slot for each in scheduler.seated}

    def other_holdings(self):
        return []

    def end_copies(self):
        """For a world with tiers."""

    def wind_down(self, rng):
        for _ in range(MAX_TURNS):
            for tidy in (self.commit, self.lift, self.pushed, self.depart):
                tidy(rng)
            self._half_turn()
            self._half_turn()
            if not (self.scheduler.sequences or self.device.queue or self.pushes or self.exposed):
                break
        else:
            pytest.fail("some sequence never ends")
        for _ in range(4):  # the last settle
            self._half_turn()
        self.end_copies()
        self.check()
        self.seen["preemptions"] += self.scheduler.preemptions
        for request, sequence in self.sequences.items():
            wanted, told = reference(sequence.job), self.told[request]
            assert told == (wanted[: len(told)] if sequence in self.cut_short else wanted)
        assert not self.scheduler.seated
        assert not self.scheduler.waiting
        while self.tree.checkpoints:
            self.evict(rng)
        self.check()
        assert self.index.size() == (0, 0)
        for ledger in (self.memory.pages, self.memory.slots):
            assert (ledger.free, ledger.cached, ledger.quarantined) == (ledger.total, 0, 0)


def replay(events, checkpoints):
    for event in events:
        if isinstance(event, Cached):
            assert event.id not in checkpoints
            before = checkpoints[event.base][1] if event.base else b""
            checkpoints[event.id] = event.salt, before + event.tokens
        else:
            del checkpoints[event.id]
    return checkpoints


WEIGHTS = {"run": 14, "admit": 5, "fork": 1, "cancel": 2, "spoil": 1, "evict": 1, "park": 1}
WEIGHTS |= {"crowd": 0.3}
WEIGHTS |= {"depart": 2, "reserve": 2, "commit": 2, "abandon": 1, "lift": 1, "push": 1, "pushed": 1}
# One number stands for an event and its details, so that a failure shrinks to a few events.
EVENTS = st.lists(st.integers(0, 1 << 30), min_size=60, max_size=140)


@pytest.mark.parametrize("name", LAYOUTS)
def test_nothing_leaks_and_every_state_is_exact_whatever_happens(name):
    layout, seen = LAYOUTS[name], defaultdict(int)

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        pages=st.sampled_from([5, 3, 4, 6, 8, 2, 12, 40]),
        slots=st.sampled_from([8, 4, 1, 2, 3, 6, 30]),
        seats=st.sampled_from([4, 8, 6, 1, 2]),
        budget=st.sampled_from([512, 64, 5, 17, 100]),
        caching=st.sampled_from([True] * 7 + [False]),
        drafts=st.sampled_from([3, 0, 0, 1, 15]),
        drafter=st.sampled_from([HeadDrafter(), HeadDrafter(), Lookup(1, 3)]),
        events=EVENTS,
    )
    def check(pages, slots, seats, budget, caching, drafts, drafter, events):
        can_reject = layout.journal or not layout.slot
        drafting = Drafting(drafter, drafts, 3 * drafts) if drafts and can_reject else None
        world = World(layout, pages, slots, seats, budget, caching, seen, drafting)
        for position, number in enumerate(events):
            rng = random.Random(number * 1000 + position)
            (event,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            if event in ("admit", "fork", "crowd") and len(world.scheduler.waiting) > 2:
                event = "run"  # or most examples would be one long queue
            getattr(world, event)(rng)
            world.check()
        world.wind_down(random.Random(0))

    check()
    print(dict(seen))
    assert len(seen) == 8
    assert min(seen.values()) >= 1, f"the examples missed something: {dict(seen)}"
