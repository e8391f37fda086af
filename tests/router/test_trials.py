"""No estimate starves itself of the work that would correct it."""

from itertools import count

import pytest

from baton.engine.rates import Rate
from baton.protocol.tokens import pack
from baton_router.fleet import Fleet
from baton_router.placement import Demand, Placer
from tests.router.scripted import info, load

numbers = count(1)


class Bench:
    def __init__(self, **loads):
        self.fleet, self.loads = Fleet(), loads
        for name, fields in loads.items():
            self.fleet.join(info(name), load(**fields))
        self.placer = Placer(self.fleet)

    def place(self, length=8192, prefix=()):
        return self.placer.place(Demand(pack([*prefix, *[next(numbers)] * length]), 256))

    def prefillers(self, requests, length=8192):
        return [self.place(length).prefill.id for _ in range(requests)]

    def report(self, name, **fields):
        self.fleet.workers[name].report(load(**self.loads[name] | fields))


BAD = {"prefill_tokens_per_s": 2.7}, {"prefill_fixed_s": 30}, {"link_bytes_per_s": 1e4}


@pytest.mark.parametrize("bad", BAD, ids=str)
def test_a_prefill_worker_that_looks_slow_gets_a_trial_and_then_its_work_back(bad):
    bench = Bench(p=bad, d={"running": 8, "prefill_fixed_s": 0.004})
    assert bench.prefillers(5) == ["d", "d", "d", "d", "p"]
    bench.fleet.workers["p"].report(load())
    assert set(bench.prefillers(9)) == {"p"}


@pytest.mark.parametrize("bad", BAD, ids=str)
def test_one_that_really_is_slow_is_tried_seldom_but_never_given_up(bad):
    bench = Bench(p=bad, d={"running": 8, "prefill_fixed_s": 0.004})
    assert bench.prefillers(600).count("p") == 7
    assert bench.prefillers(1028, 4000).count("p") == 4


def test_a_rate_that_turns_bad_is_tried_soon_however_long_the_wait_had_grown():
    bench = Bench(p={"link_bytes_per_s": 1e4}, d={"running": 8})
    bench.prefillers(600)
    bench.report("p", link_bytes_per_s=100e9)
    assert bench.prefillers(1) == ["p"]
    bench.report("p", link_bytes_per_s=1e4)
    assert "p" in bench.prefillers(5)


def test_tiny_jobs_do_not_pass_for_a_trial():
    slow = {"prefill_tokens_per_s": 700, "prefill_fixed_s": 0.001}
    bench = Bench(d1=slow, d2={"prefill_fixed_s": 0.02})
    large = []
    for _ in range(5):
        large += bench.prefillers(1)
        assert bench.prefillers(3, length=2) == ["d1"] * 3
    assert "d1" in large


def test_a_worker_on_trial_gets_no_pile_of_jobs():
    bench = Bench(p={"prefill_tokens_per_s": 2.7, "queued_tokens": 100}, d={"running": 8})
    assert set(bench.prefillers(20)) == {"d"}


def test_a_donor_whose_link_looks_slow_is_asked_for_a_push_in_the_end():
    bench, system = Bench(d1={"running": 100, "link_bytes_per_s": 1e4}, d2={}), range(-4000, 0)
    bench.fleet.cached.add("d1", 1, "", pack(system))
    pushed = [bool(bench.place(200, system).push_from) for _ in range(6)]
    assert pushed == [False, False, False, False, True, False]


def test_one_slow_link_does_not_keep_the_other_prefill_workers_idle():
    bench = Bench(p1={"link_bytes_per_s": 1e4}, p2={"queued_tokens": 10}, d={"running": 8})
    assert bench.prefillers(1) == ["p2"]


def test_a_whole_group_that_looks_slow_gets_a_trial():
    bench = Bench(d1={"running": 8})
    bad = load(prefill_tokens_per_s=2.7, decode_step_s=60)
    bench.fleet.join(info("d2", fingerprint={"revision": "b"}), bad)
    assert bench.prefillers(5)[-2:] == ["d1", "d2"]


def test_one_workers_stale_step_time_changes_no_placement():
    for step_s in (0.004, 60):
        bench = Bench(d1={"running": 9}, d2={"decode_step_s": step_s})
        bench.fleet.cached.add("d1", 1, "", pack(range(4000)))
        bench.report("d1", link_bytes_per_s=1e4)
        assert bench.place(5, range(4000)).decode.id == "d1"


def test_trials_bring_a_real_estimate_back_from_a_start_that_is_a_thousand_times_off():
    rate, bench = Rate(4, 1 / 70), Bench(p={}, d={"running": 8})
    chosen = []
    for _ in range(30):
        bench.report("p", prefill_tokens_per_s=rate.per_second, prefill_fixed_s=rate.fixed_s)
        chosen += bench.prefillers(1, 16384)
        for _ in range(2 * (chosen[-1] == "p")):
            rate.add(8192, 0.004 + 8192 / 70_000)
    assert set(chosen[-10:]) == {"p"}
