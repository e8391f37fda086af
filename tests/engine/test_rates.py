"""A worker's estimates of its own costs, against made-up steps whose true costs are known."""

import itertools
import random

import pytest

from baton.engine import calibration
from baton.engine.calibration import calibrate
from baton.engine.rates import Rate, StepRates, fit_steps
from tests.engine.driver import Driver

FIXED_S, TOKEN_S = 0.004, 1 / 70_000


def step_s(tokens):
    return FIXED_S + tokens * TOKEN_S


@pytest.mark.parametrize("slowdown", [1, 100], ids=["warm", "cold"])
def test_tiny_jobs_leave_the_cost_of_a_token_alone(slowdown):
    rate = Rate(FIXED_S, TOKEN_S)
    for _ in range(50):
        rate.add(1, slowdown * step_s(1))
    assert rate.per_second == pytest.approx(70_000, rel=0.01)


@pytest.mark.parametrize("seconds", [600, 1e-6], ids=["a freeze", "a late clock"])
def test_one_wild_measurement_moves_little(seconds):
    rate = Rate(FIXED_S, TOKEN_S)
    rate.add(8192, seconds)
    assert rate.seconds(8192) == pytest.approx(step_s(8192), rel=0.15)


@pytest.mark.parametrize("fixed_error", [0.1, 1, 100])
@pytest.mark.parametrize("token_error", [0.1, 1, 100])
def test_both_costs_are_found_from_a_bad_start_and_noisy_steps(fixed_error, token_error):
    rate, chance = Rate(FIXED_S * fixed_error, TOKEN_S * token_error), random.Random(0)
    for _ in range(200):
        tokens = round(2 ** chance.uniform(0, 13))
        rate.add(tokens, step_s(tokens) * chance.uniform(0.8, 1.2))
    assert (rate.fixed_s, rate.unit_s) == pytest.approx((FIXED_S, TOKEN_S), rel=0.15)


def test_a_link_whose_first_writes_were_small_is_not_taken_for_slow():
    link = Rate()
    assert link.per_second == 0
    for size in [50_000] * 20 + [200e6] * 4:
        link.add(size, 0.0005 + size / 40e9)
    assert link.per_second == pytest.approx(40e9, rel=0.3)


def test_the_streams_in_a_step_are_not_charged_to_its_prompt():
    rates = StepRates(FIXED_S, TOKEN_S)
    assert rates.decode_step_s == 0
    for rows in [1, 200] * 100:
        rates.add(0, rows, FIXED_S + rows * 1e-4)
    assert rates.decode_step_s == pytest.approx(0.024, rel=0.05)
    for _ in range(50):
        rates.add(500, 200, step_s(500) + 200 * 1e-4)
    assert rates.prefill.per_second == pytest.approx(70_000, rel=0.05)


def test_the_warm_up_finds_both_costs_in_a_few_steps_though_each_size_starts_cold():
    timed = []

    def time_prefill(tokens):
        timed.append(tokens)
        return step_s(tokens) + 0.02 * (timed.count(tokens) == 1)

    rate = fit_steps(time_prefill, 8192).prefill
    assert (rate.fixed_s, rate.unit_s) == pytest.approx((FIXED_S, TOKEN_S))
    assert sum(map(step_s, timed)) < 0.1


@pytest.mark.parametrize("longest", [1, 2, 3, 512])
def test_the_warm_up_stays_within_a_step_and_gives_costs_even_if_size_does_not_show(longest):
    timed = []
    rate = fit_steps(lambda tokens: timed.append(tokens) or 0.05, longest).prefill
    assert max(timed) == longest and rate.fixed_s > 0 and rate.unit_s > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_the_warm_up_leaves_nothing_but_its_timings(qwen_folder, overlap):
    driver = Driver(qwen_folder, overlap=overlap, max_model_len=20)
    calibrate(driver.engine)
    scheduler, memory = driver.scheduler, driver.scheduler.memory
    assert driver.engine.rates.prefill.per_second > 0 and driver.engine.busy_since is None
    assert not (scheduler.prefilled_tokens or scheduler.outbox or memory.tree.events)
    assert (memory.pages.free, memory.slots.free) == (memory.pages.total, memory.slots.total)


def test_the_warm_up_finds_what_drafts_cost_though_the_host_stalls(shallow_folder, monkeypatch):
    options = {"speculative_config": {"method": "ngram"}, "max_num_batched_tokens": 16}
    driver = Driver(shallow_folder, overlap=False, max_num_seqs=1, **options)
    runner, times, stalls = driver.engine.runner, [], itertools.cycle([0.1, 0.1, 0])

    def timed(step, forward=runner.forward):
        times.append(0.01 + (step.drafts and 0.002 + 0.001 * step.drafts + next(stalls)))
        return forward(step)

    monkeypatch.setattr(runner, "forward", timed)
    monkeypatch.setattr(calibration, "perf_counter", lambda: sum(times))
    calibrate(driver.engine)
    assert driver.scheduler.drafting.costs.at(1) == pytest.approx((0.3, 0.1))
