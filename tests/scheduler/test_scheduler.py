import random
from itertools import count

import pytest

from baton.cache.memory import Memory
from baton.protocol.messages import Job, Sampling, Started
from baton.protocol.tokens import pack
from baton.scheduler.marks import choose_marks
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence
from tests.scheduler.device import LAYOUTS, VOCAB, Device

names = map(str, count())


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def sequence_of(prompt, max_tokens=2, **fields):
    sampling = Sampling(max_tokens=max_tokens)
    job = Job(
        request=next(names),
        attempt=0,
        tokens=pack(prompt),
        prompt_len=len(prompt),
        sampling=sampling,
        **fields,
    )
    return Sequence(job, "router")


class Bench:
    def __init__(self, layout="hybrid", pages=200, slots=64, seats=16, budget=512):
        self.memory = Memory(LAYOUTS[layout], pages, slots)
        self.scheduler = Scheduler(self.memory, seats, budget)
        self.device = Device(self.memory)

    def add(self, prompt, max_tokens=2, **fields):
        self.scheduler.add(sequence := sequence_of(prompt, max_tokens, **fields))
        return sequence

    def turn(self):
        awaited = bool(self.device.queue)
        if step := self.scheduler.plan():
            self.device.launch(step)
        if awaited:
            self.scheduler.confirm(*self.device.finish(spoiled=()))
        return step or awaited

    def finish(self):
        while self.turn():
            pass
        assert not self.scheduler.sequences

    def cached_for(self, prompt, **fields):
        self.scheduler.outbox.clear()
        self.add(prompt, **fields)
        self.finish()
        return next(i.cached_tokens for _, i in self.scheduler.outbox if isinstance(i, Started))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_that_arrive_together_compute_their_new_prefix_once(layout):
    bench = Bench(layout)
    for number in range(8):
        bench.add([*text(1000, "shared"), 100 + number, *text(49, number)])
    bench.finish()
    assert bench.scheduler.prefilled_tokens == 1000 + 8 * 50


def test_a_prompt_that_arrives_during_a_long_prefill_gets_a_checkpoint_at_its_branch():
    bench = Bench()
    bench.add(text(3000, "shared") + [100] * 2000)
    bench.turn()
    bench.add(text(3000, "shared") + [101] * 50)
    bench.finish()
    assert bench.scheduler.prefilled_tokens == 5000 + 50


@pytest.mark.parametrize("layout", LAYOUTS)
def test_forks_compute_only_their_last_token(layout):
    bench = Bench(layout)
    for _ in range(5):
        bench.add(text(300, 0), hints=(299,))
    bench.finish()
    assert bench.scheduler.prefilled_tokens == 300 + 4


def test_the_third_prompt_on_a_prefix_resumes_where_the_second_left_the_first():
    bench = Bench()
    prompts = [[*text(777, "shared"), 100 + number, *text(200, number)] for number in range(3)]
    assert [bench.cached_for(prompt) for prompt in prompts] == [0, 0, 777]


def test_a_reply_that_is_sent_back_is_resumed_at_its_end():
    bench = Bench()
    first = bench.add(text(100, 0), max_tokens=21)
    bench.finish()
    assert bench.cached_for([*first.tokens, *text(30, 1)]) == 120


def test_another_salt_shares_nothing():
    bench = Bench()
    found = [bench.cached_for(text(200, 0), salt=salt) for salt in ("a", "b", "a")]
    assert found == [0, 0, 192]


def test_a_running_sequence_takes_the_last_slot_from_its_own_checkpoint():
    bench = Bench(slots=1)
    first = bench.add(text(100, 0), max_tokens=5)
    bench.finish()
    assert bench.cached_for([*first.tokens, *text(30, 1)]) == 104


def test_a_stream_of_arrivals_does_not_starve_a_waiting_prompt():
    bench = Bench(seats=1)
    arrival = sequence_of(text(10, 0))
    assert bench.scheduler.reserve(arrival, 10, [])
    prompt = bench.add(text(50, 1))
    bench.turn()
    overtaken = 0
    while prompt.phase is Phase.WAITING:
        # A worker hears its peers before it plans, so a freed seat is offered to them first.
        bench.memory.release(bench.scheduler.unseat(arrival))
        bench.scheduler.end(arrival)
        arrival = sequence_of(text(10, 0))
        overtaken += bench.scheduler.reserve(arrival, 10, [])
        bench.turn()
        assert overtaken <= 1
    assert overtaken == 1


def test_queued_tokens_leave_out_what_the_cache_holds():
    bench = Bench()
    bench.cached_for(text(2000, 0))
    bench.add(text(2000, 0) + text(100, 1))
    assert 100 <= bench.scheduler.queued_tokens() <= 108


def test_a_hint_near_the_end_is_not_crowded_out_by_the_default_mark():
    empty = Memory(LAYOUTS["hybrid"], 1, 1).tree.match("", b"")
    assert choose_marks(500, empty, ()) == [492]
    assert choose_marks(500, empty, (120, 495)) == [120, 495]
    assert choose_marks(30_000, empty, ()) == [8192, 16384, 24576, 29992]
