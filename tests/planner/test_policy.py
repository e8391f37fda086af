"""The policy against fleets that are a few lines of arithmetic. test_simulated has real ones."""

from collections import Counter
from itertools import groupby

import pytest

from baton.errors import SetupError
from baton_planner.options import ClusterOptions, PolicyOptions
from baton_planner.policy import Policy
from baton_planner.reading import PoolReading, Reading, percentile

START_S = 150
RATE = 10_000


def reading(now, ready, work=0.0, spill=0.0, streams=0.0, seats=100, ttft=0.1, tpot=0.01):
    """`work` and `spill` are the workers' worth of prefill that each pool does."""
    running = min(streams, seats * ready["decode"])
    pools = {
        "prefill": PoolReading(
            ready=ready["prefill"], prefilled_tokens=work * RATE * 10, tokens_per_s=RATE
        ),
        "decode": PoolReading(
            ready=ready["decode"],
            running=running,
            waiting=streams - running,
            fullness=running / seats / ready["decode"],
            prefilled_tokens=spill * RATE * 10,
            tokens_per_s=RATE,
        ),
    }
    ttfts, tpots = (Counter({(seconds, seconds): 50}) for seconds in (ttft, tpot))
    return Reading(time=now, pools=pools, ttft=ttfts, tpot=tpots, gaps=tpots)


def sizes(fleet, seconds=3000, start=(1, 1), start_s=START_S, **options):
    """Each (prefill, decode) in turn. `fleet(now, prefill, decode)` gives a reading's fields."""
    policy = Policy(PolicyOptions(**{"max_prefill": 16, "max_decode": 16} | options))
    ready_at = {"prefill": [0] * start[0], "decode": [0] * start[1]}
    history = [start]
    for now in range(0, seconds, 10):
        ready = {role: sum(at <= now for at in times) for role, times in ready_at.items()}
        fields = fleet(now, *ready.values())
        seen = None if fields is None else reading(now, ready, **fields)
        wanted = {role: len(times) for role, times in ready_at.items()}
        for role, decision in policy.decide(seen, wanted).items():
            ready_at[role] = (ready_at[role] + [now + start_s] * decision.size)[: decision.size]
        history.append(tuple(map(len, ready_at.values())))
    return [size for size, _ in groupby(history)]


def test_workers_that_are_starting_are_not_asked_for_again():
    assert sizes(lambda *_: {"streams": 100}) == [(1, 1), (1, 2)]


def test_workers_that_never_start_do_not_make_it_ask_for_more_and_are_given_up():
    def fleet(now, *_):
        return {"streams": 5000 if now < 1000 else 10}

    assert sizes(fleet, start_s=10**9) == [(1, 1), (1, 3), (1, 2), (1, 1)]


def test_slow_tokens_from_prompts_on_decode_workers_grow_prefill():
    def fleet(now, prefill, decode):
        spill = min(max(2.5 - prefill, 0), 0.9 * decode)
        slowdown = 1 / (1 - spill / decode)
        load = {"work": min(prefill, 2.5), "spill": spill, "streams": 20 * slowdown}
        return load | {"tpot": 0.02 * slowdown}

    assert sizes(fleet) == [(1, 1), (3, 1), (4, 1)]


def test_slow_first_tokens_behind_full_decode_workers_grow_decode():
    def fleet(now, prefill, decode):
        return {"work": 0.5, "streams": 500, "ttft": 30 if decode < 5 else 0.1}

    history = sizes(fleet)
    assert history == sorted(history) and history[-1] == (1, 7)


def test_a_size_that_missed_the_target_is_not_tried_again():
    def fleet(now, prefill, decode):
        return {"streams": 60, "tpot": 0.08 if decode == 1 else 0.01}

    assert sizes(fleet) == [(1, 1), (1, 2)]


def test_a_missed_ttft_grows_a_prefill_pool_that_does_not_look_busy():
    def fleet(now, prefill, decode):
        return {"work": 0.6, "ttft": 3 if prefill == 1 else 0.5}

    assert sizes(fleet) == [(1, 1), (2, 1)]


def test_a_target_that_no_size_can_meet_does_not_fill_the_cluster():
    assert sizes(lambda *_: {"work": 0.1, "streams": 3, "ttft": 9, "tpot": 9}) == [(1, 1)]


def test_a_load_that_wavers_at_the_threshold_changes_the_size_once():
    assert sizes(lambda now, *_: {"streams": 75 + now // 400 % 2 * 10}) == [(1, 1), (1, 2)]


def test_an_idle_pool_shrinks_after_the_delay_and_a_quarter_at_a_time():
    assert sizes(lambda *_: {}, seconds=350, start=(1, 8)) == [(1, 8)]
    assert [decode for _, decode in sizes(lambda *_: {}, start=(1, 8))] == [8, 6, 5, 4, 3, 2, 1]


def test_without_readings_only_the_bounds_apply():
    assert sizes(lambda *_: None, start=(0, 8), max_decode=6) == [(0, 8), (1, 6)]


def test_without_a_prefill_pool_prompts_grow_decode():
    history = sizes(lambda *_: {"spill": 0.9}, start=(0, 1), min_prefill=0, max_prefill=0)
    assert history == [(0, 1), (0, 2)]


def test_an_empty_prefill_pool_starts_once_there_are_prompts():
    def fleet(now, prefill, decode):
        return {"work" if prefill else "spill": 0.5 * (500 < now < 1500)}

    assert sizes(fleet, start=(0, 1), min_prefill=0) == [(0, 1), (1, 1), (0, 1)]


def test_a_percentile_is_interpolated_and_two_slow_requests_do_not_count():
    assert percentile([Counter({(0, 1): 50}), Counter({(1, 3): 50})], 75) == 2
    assert percentile([Counter({(0, 1): 8, (50, 75): 2})], 99) == 1
    assert percentile([Counter({(50, 75): 2})], 99) == 0


@pytest.mark.parametrize(
    ("options", "fields", "flag"),
    [
        (PolicyOptions, {"min_decode": 5}, "--min-decode"),
        (PolicyOptions, {"max_prefill": 0}, "--min-prefill"),
        (PolicyOptions, {"window": 1}, "--window"),
        (ClusterOptions, {"routers": ("http://router:8000",)}, "--routers"),
    ],
)
def test_options_that_cannot_work_are_refused(options, fields, flag):
    with pytest.raises(SetupError, match=flag):
        options(**fields)
