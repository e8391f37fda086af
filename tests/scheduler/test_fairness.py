from collections import Counter
from itertools import count

import pytest

from baton.protocol.messages import Claim
from baton.scheduler.fairness import PATIENCE
from baton.scheduler.sequence import Phase
from tests.scheduler.test_scheduler import Bench, sequence_of, text

HEAVY, LIGHT = Claim("heavy"), Claim("light")
seeds = count(1000)


def add(bench, claim, length=100, max_tokens=1):
    return bench.add(text(length, next(seeds)), max_tokens, claim=claim)


def run(bench, turns):
    """The prompt tokens of each step that was planned, by tenant."""
    steps = []
    for _ in range(turns):
        if not isinstance(step := bench.turn(), bool):
            steps.append(tokens := Counter())
            for chunk in step.chunks:
                tokens[chunk.sequence.job.claim.tenant] += chunk.end - chunk.start
    return steps


def test_a_light_tenant_has_the_very_next_step_to_itself():
    bench = Bench(budget=128)
    for length in 2000, 300, 300:
        add(bench, HEAVY, length)
    assert run(bench, 6) == [{"heavy": 128}] * 3  # none is planned behind another
    add(bench, LIGHT, 10)
    assert run(bench, 2) == [{"light": 10}, {"heavy": 128}]


def test_of_two_tenants_that_come_together_the_one_that_asks_for_less_is_first():
    bench = Bench(budget=128)
    add(bench, HEAVY, 300), add(bench, LIGHT, 10)
    assert run(bench, 1) == [{"light": 10}]


def test_without_tenants_a_step_is_planned_while_a_full_one_runs():
    bench = Bench(budget=128)
    add(bench, Claim(), 2000)
    assert len(run(bench, 6)) == 6


def test_busy_tenants_get_prompt_tokens_by_their_weights_whatever_their_prompts():
    bench = Bench(budget=64, seats=32)
    add(bench, Claim("a", 3), 3000)
    for _ in range(60):
        add(bench, Claim("b", 1), 20)
    tokens = sum(run(bench, 80), Counter())
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.2)


def test_a_tenant_saves_up_no_more_than_a_step_while_it_is_idle():
    bench = Bench(budget=64)
    add(bench, HEAVY, 4000)
    add(bench, LIGHT, 10)
    run(bench, 60)
    add(bench, LIGHT, 2000)
    assert 4 <= sum("heavy" in step for step in run(bench, 20)) <= 5


def test_a_better_priority_goes_first_and_equals_keep_their_order():
    bench, order = Bench(seats=1), []
    sequences = [add(bench, Claim(priority=priority)) for priority in (5, 0, -1, 0, 5, -1)]
    while bench.turn():
        order += [n for n, s in enumerate(sequences) if s.started and n not in order]
    assert order == [2, 5, 1, 3, 0, 4]


def test_a_better_priority_does_not_wait_for_a_worse_one_with_its_prefix():
    bench, prompt = Bench(budget=64), text(1000, 1)
    bench.add(prompt, claim=Claim(priority=1))
    bench.turn()
    urgent = bench.add([*prompt, 1], claim=Claim())
    run(bench, 4)
    assert urgent.launched > 0


def test_the_oldest_gets_its_turn_under_an_endless_better_priority():
    bench = Bench(seats=1)
    patient = add(bench, Claim(priority=9), 10)
    for _ in range(2 * PATIENCE):
        add(bench, Claim(), 10), add(bench, Claim(), 10)
        run(bench, 3)
        if patient.started:
            break
    assert patient.started and patient.passed == PATIENCE


@pytest.mark.parametrize("pools", [{"seats": 4}, {"pages": 12}], ids=["seats", "pages"])
@pytest.mark.parametrize(
    ("claim", "displaces"),
    [(LIGHT, True), (Claim("heavy", 1, -1), True), (HEAVY, False), (Claim("light", 1, 1), False)],
)
def test_a_full_worker_makes_room_only_for_one_that_is_owed_it(pools, claim, displaces):
    bench = Bench(**pools)
    page = bench.memory.layout.page_tokens
    for _ in range(6):
        add(bench, HEAVY, page + 1, page // 2)
    run(bench, 4)
    newcomer = add(bench, claim, 3 * page)
    run(bench, 8)
    assert (newcomer.started, bench.scheduler.preemptions > 0) == (displaces, displaces)
    bench.finish()


def test_busy_tenants_hold_seats_by_their_weights_and_then_leave_each_other_alone():
    bench = Bench(seats=8)
    for claim in Claim("a", 1), Claim("b", 3):
        for _ in range(10):
            add(bench, claim, 5, 200)
        run(bench, 30)
    assert Counter(each.level.tenant for each in bench.scheduler.seated) == {"a": 2, "b": 6}
    assert bench.scheduler.preemptions == 6


def test_the_tenant_with_the_most_gives_way_when_replies_outgrow_the_pages():
    bench = Bench(pages=8)
    page = bench.memory.layout.page_tokens
    for _ in range(3):
        add(bench, HEAVY, page - 1, 2 * page)
    run(bench, 2)
    youngest = add(bench, LIGHT, page - 1, 2 * page)
    bench.finish()
    assert bench.scheduler.preemptions and not youngest.preempted_at


def test_handoffs_that_wait_leave_seats_for_another_tenant():
    bench = Bench(seats=8, budget=16)
    for claim in [HEAVY] * 12 + [LIGHT]:
        (sequence := sequence_of(text(16, next(seeds)), claim=claim)).leaves = True
        bench.scheduler.add(sequence)
        run(bench, 3)
    assert sequence.phase is Phase.PARKED and len(bench.scheduler.seated) == 7


def test_a_light_tenants_handoff_passes_the_others_and_keeps_the_room_that_it_frees():
    bench = Bench(seats=3)
    scheduler = bench.scheduler
    for _ in range(5):
        add(bench, HEAVY, 5, 200)
    offered = [sequence_of(text(5, next(seeds)), claim=claim) for claim in (HEAVY, HEAVY, LIGHT)]
    run(bench, 4)
    for _ in range(4):
        first = next(scheduler.in_turn(offered))
        if scheduler.reserve(first, 5, []):
            break
        run(bench, 2)
    assert (offered[2].phase, scheduler.preemptions) == (Phase.ARRIVING, 1)
