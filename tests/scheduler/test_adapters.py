"""More adapters than the device has places for."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cache.layout import CacheLayout, CacheTensor
from baton.cache.memory import Memory
from baton.protocol.messages import Claim, Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase, Sequence
from baton.scheduler.step import Sampled

LAYOUT = CacheLayout((CacheTensor("keys", "float32", 1, (1,)),))


class Bench:
    def __init__(self, places, pages=256):
        self.scheduler = Scheduler(Memory(LAYOUT, pages, 1, False), 16, 256, adapter_places=places)
        self.places = places
        self.count = 0

    def sequence(self, adapter, max_tokens=4, length=5, tenant=""):
        self.count += 1
        job = Job(
            request=str(self.count),
            attempt=0,
            tokens=pack(range(length)),
            prompt_len=length,
            sampling=Sampling(max_tokens=max_tokens),
            adapter=adapter,
            claim=Claim(tenant),
        )
        return Sequence(job, "router")

    def add(self, *arguments, **named):
        self.scheduler.add(sequence := self.sequence(*arguments, **named))
        return sequence

    def step(self):
        step = self.scheduler.plan()
        pairs = {(each.job.adapter, each.adapter_place) for each in self.scheduler.seated}
        assert len(pairs) == len(dict(pairs)) == len({place for _, place in pairs})
        assert all(bool(name) == (0 < place <= self.places) for name, place in pairs)
        if step:
            self.scheduler.confirm(step, [Sampled([0]) for _ in step.decodes + step.chunks])
        return step


def test_an_adapter_gets_a_place_however_busy_the_others_stay():
    bench = Bench(2)
    for _ in range(3):
        bench.add("a"), bench.add("b"), bench.step()
    late, later = bench.add("c"), []
    for _ in range(6):
        later += bench.add("a"), bench.add("b"), bench.add("")
        bench.step()
    assert late.started
    begun = Counter(each.job.adapter for each in later if each.started)
    assert begun[""] == 6 and max(begun["a"], begun["b"]) >= 5, "only one adapter was to yield"


@pytest.mark.parametrize("places", [2, 4], ids=["no place is free", "no seat is free"])
def test_a_light_tenants_adapter_passes_a_heavy_tenants_backlog_over_many_adapters(places):
    bench, reply = Bench(places), 20
    backlog = [bench.add(adapter, reply, tenant="heavy") for adapter in "abc" * 30]
    bench.step()
    assert len(bench.scheduler.seated) == 16
    light = bench.add("own", tenant="light")
    # A seat can be taken from the heavy tenant at once, and a place only as its replies end.
    for _ in range(3 if places == 4 else reply + 3):
        bench.step()
    assert light.started
    while bench.step() or bench.step():
        pass
    assert [each.generated for each in backlog] == [reply] * 90


def test_an_adapter_stops_yielding_once_the_request_that_waited_is_cancelled():
    bench = Bench(1)
    bench.add("a", 100), bench.step()
    waiting, behind = bench.add("b"), bench.add("a")
    bench.step()
    assert not behind.started
    bench.scheduler.end(waiting)
    bench.step(), bench.step()
    assert behind.started


def test_the_adapter_that_was_unused_for_longest_loses_its_place():
    bench, places = Bench(2), []
    for adapter in "abac":
        sequence = bench.add(adapter, 1)
        bench.step()
        places.append(sequence.adapter_place)
    assert places == [1, 2, 1, 2]


def test_a_handoff_gets_a_place_past_the_requests_that_yield_it():
    bench = Bench(1)
    bench.add("a"), bench.step()
    arriving = bench.sequence("b")
    for _ in range(8):
        if bench.scheduler.adapters.allows("b") and bench.scheduler.reserve(arriving, 5, []):
            break
        bench.add("a"), bench.step()
    assert (arriving.phase, arriving.adapter_place) == (Phase.ARRIVING, 1)


@settings(max_examples=60, deadline=None)
@given(
    st.integers(1, 3),
    st.lists(st.tuples(st.sampled_from(["", *"abcde"]), st.integers(1, 70), st.integers(1, 130))),
)
def test_all_requests_end_and_no_two_adapters_share_a_place_under_preemption(places, requests):
    bench, sequences = Bench(places, pages=6), []
    for request in requests:
        sequences.append(bench.add(*request))
        bench.step()
    while bench.step() or bench.step():
        pass
    assert [each.generated for each in sequences] == [reply for _, reply, _ in requests]
