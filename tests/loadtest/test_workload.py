import json

import numpy as np
import pytest

from baton_loadtest.dialogue import Author
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.record import Record
from baton_loadtest.slo import Slo
from baton_loadtest.workload import Workload


def conversations(**flags):
    return list(Workload(WorkloadOptions(**flags)))


@pytest.mark.parametrize(("burstiness", "spread"), [(None, 1.0), (0.25, 2.0)])
def test_arrivals_have_their_rate_and_their_burstiness(burstiness, spread):
    found = conversations(request_rate=50, burstiness=burstiness, num_prompts=6000)
    gaps = np.diff([each.at for each in found])
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.08)
    assert gaps.std() / gaps.mean() == pytest.approx(spread, rel=0.08)


def test_the_rate_counts_requests_not_conversations_and_a_duration_bounds_them():
    found = conversations(request_rate=40, turns="2..6", duration=100)
    assert sum(len(each.turns) for each in found) == pytest.approx(4000, rel=0.1)


def test_lengths_follow_their_distributions_whatever_the_rate():
    shape = {"input_tokens": "lognormal(500, 1)", "output_tokens": "3..5", "num_prompts": 2000}
    slow, fast = ([c.turns[0] for c in conversations(request_rate=r, **shape)] for r in (1, 9))
    assert slow == fast
    assert np.median([turn.pieces[0][1] for turn in slow]) == pytest.approx(500, rel=0.1)
    assert {turn.output_tokens for turn in slow} == {3, 4, 5}


def test_a_scaled_trace_keeps_its_shared_prefixes_and_its_copies_share_nothing(tmp_path):
    rows = [(0, 2048, [0, 1, 2, 3]), (4000, 1500, [0, 1, 9])]
    trace = [
        {"timestamp": t, "input_length": n, "output_length": 80, "hash_ids": ids}
        for t, n, ids in rows
    ]
    (path := tmp_path / "trace.json").write_text(json.dumps(trace, indent=2))
    found = conversations(trace=str(path), length_scale=1 / 16, time_scale=0.5, copies=2)
    assert [each.at for each in found] == [0, 1, 2, 3]
    first, copy, second, _ = (Author("x").tokens(each.turns[0].pieces) for each in found)
    assert (len(first), len(second), found[0].turns[0].output_tokens) == (128, 94, 5)
    assert (first[:94] != second).argmax() == 64
    assert first[0] != copy[0]
    assert [each.at for each in conversations(trace=str(path), request_rate=10)] == [0, 0.1]


def record(ttft, gaps=(), error=None):
    made = Record(planned=0.0, output_tokens=len(gaps) + 1, error=error)
    for time in np.cumsum([ttft, *gaps]).tolist():
        made.heard(time)
    made.ended = made.last
    return made


def held(slo, records):
    return all(verdict.held for verdict in Slo.parse(slo).judge(records))


def test_a_percentile_allows_exactly_its_share_of_slow_requests():
    assert held("TTFT_p99 < 0.5s", [record(0.1)] * 99 + [record(9)])
    assert not held("ttft_p99<500ms", [record(0.1)] * 98 + [record(9)] * 2)


def test_a_failure_misses_an_slo_unless_it_allows_for_errors():
    records = [record(0.1)] * 99 + [record(0.1, error="HTTP 500")]
    assert not held("ttft_p50<1s", records)
    assert held("ttft_p50<1s,errors<2%", records)


def test_an_objective_with_nothing_measured_is_missed():
    assert not held("tpot_p99<1s", [record(0.1)])
    assert not held("cached>0%", [record(0.1)])


def test_one_stall_breaks_a_gap_objective_that_tpot_hides():
    stalled, smooth = record(0.1, [0.01] * 49 + [0.5]), record(0.1, [0.02] * 50)
    assert Slo.parse("tpot_p99<30ms").count_good([stalled, smooth]) == 2
    assert Slo.parse("itl_p99<30ms").count_good([stalled, smooth]) == 1
