from collections import Counter
from itertools import count

import pytest

from baton.protocol.messages import PoolCount, TierLoad
from baton.protocol.tokens import pack
from baton_router.fleet import Fleet
from baton_router.placement import Demand, Placer
from tests.router.scripted import info, load

SYSTEM = list(range(100_000, 104_000))
numbers = count(1)


def fleet_of(info_fields=None, **loads):
    fleet = Fleet()
    for name, fields in loads.items():
        fleet.join(info(name, **(info_fields or {})), load(**fields))
    return fleet


def fresh(length):
    return [next(numbers)] * length


def hold(fleet, worker, tokens, salt=""):
    fleet.cached.add(worker, next(numbers), salt, pack(tokens))


def place(fleet, tokens, policy="checkpoints", local=None, **fields):
    return Placer(fleet, policy, local).place(Demand(pack(tokens), 256, **fields))


def route(plan):
    return plan.prefill.id, plan.decode.id


def commit(fleet, tokens):
    plan, number = place(fleet, tokens), next(numbers)
    plan.decode.add_pending(number, prefill=0, tokens=len(tokens))
    plan.prefill.add_pending(number, prefill=len(tokens) - plan.depth, tokens=len(tokens))
    fleet.promised.add(plan.prefill.id, number, "", pack(tokens))
    return plan


UNMEASURED = {"prefill_tokens_per_s": 0, "decode_step_s": 0, "link_bytes_per_s": 0}


@pytest.mark.parametrize("rates", [{}, UNMEASURED, {"link_bytes_per_s": 1e9}])
def test_a_long_prompt_is_handed_off_while_streams_run(rates):
    fleet = fleet_of(p={"queued_tokens": 16384, **rates}, d={"running": 32, **rates})
    assert route(place(fleet, fresh(8192))) == ("p", "d")


def test_an_idle_decode_worker_prefills_a_short_prompt_and_not_a_long_one():
    fleet = fleet_of(p={}, d={})
    assert route(place(fleet, fresh(128))) == ("d", "d")
    assert route(place(fleet, fresh(8192))) == ("p", "d")


def test_a_few_uncached_tokens_are_not_worth_a_handoff():
    fleet = fleet_of(p={}, d={"running": 32})
    hold(fleet, "d", SYSTEM)
    plan = place(fleet, SYSTEM + fresh(5))
    assert route(plan) == ("d", "d") and plan.depth == len(SYSTEM)


def test_a_swamped_prefill_worker_is_bypassed():
    fleet = fleet_of(p={"queued_tokens": 500_000}, d={"running": 4})
    assert route(place(fleet, fresh(2000))) == ("d", "d")


def test_the_bytes_of_the_slot_count():
    loads = {"p": {"link_bytes_per_s": 1e9}, "d": {"running": 8}}
    assert route(place(fleet_of(**loads), fresh(100))) == ("d", "d")
    assert route(place(fleet_of({"slot_bytes": 1000}, **loads), fresh(100))) == ("p", "d")


def test_a_reply_cached_on_a_busy_decode_worker_is_pushed_to_a_prefill_worker():
    fleet = fleet_of(p={}, d={"running": 32})
    hold(fleet, "d", SYSTEM)
    plan = place(fleet, SYSTEM + fresh(2000))
    assert route(plan) == ("p", "d") and (plan.push_from.id, plan.depth) == ("d", len(SYSTEM))


def test_a_prefix_is_computed_again_where_the_link_is_slower_than_that():
    fleet = fleet_of(d1={"running": 100, "link_bytes_per_s": 1e8}, d2={})
    hold(fleet, "d1", SYSTEM)
    plan = place(fleet, SYSTEM + fresh(200))
    assert route(plan) == ("d2", "d2") and (plan.push_from, plan.depth) == (None, 0)
    assert plan.branch == len(SYSTEM)


def test_full_caches_get_a_second_copy_only_for_a_much_shorter_queue():
    def chosen(free, queued):
        pages = PoolCount(10_000, free, 10_000 - free, 0)
        fleet = fleet_of(d1={"pages": pages, "queued_tokens": queued}, d2={"pages": pages})
        hold(fleet, "d1", SYSTEM)
        return place(fleet, SYSTEM + fresh(200)).prefill.id

    assert chosen(free=9_900, queued=4000) == "d2"
    assert chosen(free=0, queued=4000) == "d1"
    assert chosen(free=0, queued=16_000) == "d2"


def test_a_checkpoint_beats_more_pages_without_one():
    fleet = fleet_of(d1={}, d2={})
    hold(fleet, "d1", SYSTEM + fresh(10))
    hold(fleet, "d2", SYSTEM[:3000])
    prompt = SYSTEM + fresh(200)
    plan = place(fleet, prompt)
    assert (plan.prefill.id, plan.depth, plan.branch) == ("d2", 3000, len(SYSTEM))
    assert place(fleet, prompt, "pages-only").prefill.id == "d1"


def test_a_model_without_a_slot_resumes_wherever_its_pages_end():
    fleet = fleet_of({"slot_bytes": 0}, d1={}, d2={})
    hold(fleet, "d2", SYSTEM + fresh(10))
    plan = place(fleet, SYSTEM + fresh(200))
    assert (plan.prefill.id, plan.depth, plan.branch) == ("d2", len(SYSTEM), None)


def test_the_last_token_is_always_computed():
    fleet = fleet_of(d={})
    hold(fleet, "d", SYSTEM)
    hold(fleet, "d", SYSTEM[:-8])
    assert place(fleet, SYSTEM).depth == len(SYSTEM) - 8


@pytest.mark.parametrize("fields", [{"salt": "other"}, {"use_cache": False}])
def test_another_tenant_or_a_scored_prompt_sees_no_cache(fields):
    fleet = fleet_of(d={})
    hold(fleet, "d", SYSTEM)
    plan = place(fleet, SYSTEM + fresh(200), **fields)
    assert (plan.depth, plan.branch) == (0, None)


def test_a_popular_prefix_spreads_with_one_push_to_each_worker():
    fleet = fleet_of(d1={}, d2={}, d3={}, d4={})
    hold(fleet, "d1", SYSTEM)
    plans = [commit(fleet, SYSTEM + fresh(200)) for _ in range(40)]
    assert set(Counter(plan.decode.id for plan in plans).values()) == {10}
    assert sorted(plan.prefill.id for plan in plans if plan.push_from) == ["d2", "d3", "d4"]
    assert {plan.depth for plan in plans} == {len(SYSTEM)}


def test_requests_that_arrive_together_with_a_new_prefix_share_a_prefill_worker():
    fleet = fleet_of(p1={}, p2={}, d1={"running": 8}, d2={"running": 8})
    plans = [commit(fleet, SYSTEM + fresh(200)) for _ in range(8)]
    assert len({plan.prefill.id for plan in plans}) == 1
    assert set(Counter(plan.decode.id for plan in plans).values()) == {4}


def test_a_burst_spreads_before_any_worker_has_reported_it():
    fleet = fleet_of(p1={}, p2={}, d1={"running": 8}, d2={"running": 8})
    plans = [commit(fleet, fresh(2000)) for _ in range(8)]
    assert Counter(name for plan in plans for name in route(plan)) == dict.fromkeys(
        fleet.workers, 4
    )


def test_a_job_counts_once_when_the_load_takes_it_over():
    view = fleet_of(d={}).workers["d"]
    for number in (1, 2):
        view.add_pending(number, prefill=100, tokens=100)
        view.sent(number)
    view.report(load(accepted_jobs=1, waiting=1, queued_tokens=100))
    assert (view.sequences, view.queued_tokens) == (2, 200)
    view.report(load(accepted_jobs=2, running=2, queued_tokens=50))
    assert (view.sequences, view.queued_tokens) == (2, 50)


@pytest.mark.parametrize("pool", ["pages", "slots"])
def test_a_decode_worker_without_memory_is_the_last_choice(pool):
    fleet = fleet_of(d1={"running": 2, pool: PoolCount(8, 0, 0, 0)}, d2={"running": 20})
    assert place(fleet, fresh(100)).decode.id == "d2"


def test_the_flag_sets_how_many_uncached_tokens_stay_local():
    fleet = fleet_of(p={}, d={"running": 32})
    hold(fleet, "d", SYSTEM)
    assert route(place(fleet, SYSTEM + fresh(500), local=500)) == ("d", "d")
    assert route(place(fleet, SYSTEM + fresh(501), local=500)) == ("p", "d")
    assert route(place(fleet, SYSTEM + fresh(1), local=0)) == ("p", "d")


def test_decode_workers_prefill_when_no_prefill_worker_can():
    for fleet in (
        fleet_of(d={}),
        fleet_of(p={"draining": True}, d={}),
        fleet_of({"can_hand_off": False}, p={}, d={}),
    ):
        assert route(place(fleet, fresh(8192), local=0)) == ("d", "d")


def test_nothing_is_placed_without_a_working_decode_worker():
    assert place(fleet_of(p={}, d1={"draining": True}, d2={"stalled": True}), fresh(5)) is None


def test_no_prefix_is_pushed_to_other_weights():
    fleet = fleet_of(d1={"running": 200})
    fleet.join(info("d2", fingerprint={"revision": "b"}), load())
    hold(fleet, "d1", SYSTEM)
    plan = place(fleet, SYSTEM + fresh(200))
    assert (plan.prefill.id, plan.push_from, plan.depth) == ("d2", None, 0)


def test_round_robin_takes_turns_whatever_is_cached():
    fleet = fleet_of(p1={}, p2={}, d1={}, d2={}, d3={})
    hold(fleet, "p1", SYSTEM)
    placer = Placer(fleet, "round-robin")
    plans = [placer.place(Demand(pack(SYSTEM + fresh(9)), 256)) for _ in range(4)]
    assert list(map(route, plans)) == [("p1", "d1"), ("p2", "d2"), ("p1", "d3"), ("p2", "d1")]
    assert not any(plan.push_from for plan in plans)


def store(fleet, tier, worker, tokens):
    fleet.stored[tier].add(worker, next(numbers), "", pack(tokens))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_prompt_goes_to_the_worker_that_can_load_its_prefix(tier):
    fleet, history = fleet_of(a={}, b={}), fresh(30_000)
    store(fleet, tier, "b", history)
    plan = place(fleet, history + fresh(10))
    assert (route(plan), plan.depth, plan.push_from, plan.follows) == (
        ("b", "b"),
        30_000,
        None,
        False,
    )
    fleet.leave(fleet.workers["b"])
    assert not len(fleet.stored[tier])


def test_a_disk_that_is_measured_to_be_slower_than_computing_attracts_nothing():
    slow = {"disk": TierLoad(1, 1, 0, bytes_per_s=50e6)}
    fleet, history = fleet_of(a={}, b={"running": 2, "tiers": slow}), fresh(30_000)
    store(fleet, "disk", "b", history)
    plan = place(fleet, history + fresh(10))
    assert (route(plan), plan.depth) == (("a", "a"), 0)


def test_a_prefix_in_a_busy_peers_host_memory_is_pushed():
    fleet, history = fleet_of(a={}, b={"queued_tokens": 200_000}), fresh(30_000)
    store(fleet, "host", "b", history)
    plan = place(fleet, history + fresh(10))
    assert (route(plan), plan.depth, plan.push_from.id) == (("a", "a"), 30_000, "b")


def test_a_push_from_a_peers_device_beats_the_workers_own_disk():
    fleet, history = fleet_of(a={}, b={"queued_tokens": 200_000}), fresh(30_000)
    hold(fleet, "b", history)
    store(fleet, "disk", "a", history)
    assert place(fleet, history + fresh(10)).push_from.id == "b"
