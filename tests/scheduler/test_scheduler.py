import random
from itertools import count

import pytest

from baton.cache.memory import Memory
from baton.protocol.images import Image
from baton.protocol.messages import Job, Sampling, Started
from baton.protocol.tokens import pack
from baton.scheduler.admission import AWAITING_IMAGES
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
    def __init__(self, layout="hybrid", pages=200, slots=64, seats=16, budget=512, drafting=None):
        self.memory = Memory(LAYOUTS[layout], pages, slots)
        self.scheduler = Scheduler(self.memory, seats, budget, drafting)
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
    assert choose_marks(500, empty, (120, 499)) == [120, 499]
    assert choose_marks(500, empty, (500,)) == [499]
    assert choose_marks(30_000, empty, ()) == [8192, 16384, 24576, 29992]


def test_the_hint_for_a_prompts_own_choices_says_nothing_of_its_next_turn():
    empty = Memory(LAYOUTS["hybrid"], 1, 1).tree.match("", b"")
    assert choose_marks(500, empty, (499,), forks=True) == [492]
    assert choose_marks(500, empty, (480, 499), forks=True) == [480, 499]


@pytest.mark.parametrize("scarce", [{"seats": 8}, {"slots": 8}, {"pages": 24}])
def test_a_requests_choices_leave_room_for_another_request(scarce):
    bench = Bench(**scarce)
    choices = [bench.add(text(70, 0), max_tokens=400, group="many") for _ in range(20)]
    for turns in (10, 300):  # before and after the choices have grown
        for _ in range(turns):
            bench.turn()
        light = bench.add(text(20, turns))
        for _ in range(6):
            bench.turn()
        assert light.phase is Phase.ENDED
        assert sum(each.phase is Phase.RUNNING for each in choices) > 1
    assert not any(each.phase is Phase.ENDED for each in choices[:1])
    bench.finish()
    assert {each.generated for each in choices} == {400}


def test_choices_that_have_their_share_keep_no_arrival_out():
    bench = Bench(pages=12)
    for _ in range(4):
        bench.add(text(10, 0), max_tokens=400, group="many")
    while not bench.scheduler.preemptions:
        bench.turn()
    for _ in range(3):
        bench.turn()
    assert bench.scheduler.waiting[0].started
    assert bench.scheduler.reserve(sequence_of(text(10, 1)), 10, [])


def test_choices_of_a_long_prompt_count_its_pages_once():
    bench = Bench(pages=40)
    choices = [bench.add(text(1000, 0), max_tokens=20, group="many") for _ in range(6)]
    for _ in range(8):
        bench.turn()
    assert {each.phase for each in choices} == {Phase.RUNNING}


def test_a_requests_prompts_take_turns_with_other_requests():
    bench = Bench(budget=100)
    prompts = [bench.add(text(100, n), group="many").job.request for n in range(4)]
    others = [bench.add(text(100, 10 + n)).job.request for n in range(2)]
    bench.finish()
    order = [item.request for _, item in bench.scheduler.outbox if isinstance(item, Started)]
    assert order == [prompts[0], *others, *prompts[1:]]


def test_short_prompts_get_half_of_each_step_of_a_long_prefill_and_a_long_one_waits():
    bench = Bench(budget=100)
    first, second = bench.add(text(3000, 0)), bench.add(text(3000, 1))
    bench.turn()
    short = [bench.add(text(100, 10 + n)) for n in range(5)]
    for _ in range(10):
        bench.turn()
    assert [each.launched >= 100 for each in short] == [True] * 5
    assert (first.launched, second.phase) == (600, Phase.WAITING)
    bench.finish()


def test_long_prompts_with_no_short_one_beside_them_get_whole_steps_in_their_order():
    bench = Bench(budget=100)
    first, second = bench.add(text(1050, 0)), bench.add(text(1050, 1))
    for steps in range(1, 22):
        bench.turn()
        assert min(first.launched, 1050) == min(100 * steps, 1050)
        assert second.launched == max(100 * steps - 1050, 0)
    bench.finish()


def test_a_prefill_stops_before_an_image_that_is_not_encoded_and_holds_up_no_text():
    bench = Bench(seats=AWAITING_IMAGES + 1, budget=64)
    images = [Image(10, 80, 10, bytes([n]), b"") for n in range(10)]
    seeing = [bench.add(text(100, n), images=(image,)) for n, image in enumerate(images)]
    plain = bench.add(text(100, "plain"))
    while bench.turn():
        pass
    assert plain.phase is Phase.ENDED
    assert [each.computed for each in bench.scheduler.seated] == [10] * AWAITING_IMAGES
    bench.scheduler.encoded |= {image.digest for image in images}
    bench.finish()
    assert all(each.generated == 2 for each in seeing)
