import pytest

from baton.errors import SetupError
from baton.protocol.messages import Claim
from baton_loadtest.options import PlanOptions, RunOptions, WorkerModelOptions, WorkloadOptions
from baton_loadtest.report import read_report
from baton_loadtest.simulator import engine
from baton_loadtest.simulator.cluster import Cluster
from baton_loadtest.simulator.plan import plan, simulate
from baton_loadtest.simulator.profile import Work
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.timing import Timing, chunk_work
from baton_loadtest.workload import Workload
from tests.loadtest.profiles import LAUNCH_S, REQUEST_S, made_up_profile, step_s

AGENTS = {"prefix_tokens": 6000, "prefixes": 5, "turns": "3..7", "history": "kept"}
AGENTS |= {"input_tokens": "200..900", "output_tokens": "1..90", "think_time": 0.2}


def prepare(profile=None, workers=None, **flags):
    workload = Workload(WorkloadOptions(**flags))
    options = WorkerModelOptions(profile="", **workers or {})
    return Setup(profile or made_up_profile(), options, workload), workload


def test_the_fit_gives_the_times_of_steps_that_were_not_measured():
    timing = Timing(made_up_profile())
    for work in (Work(23, 100_000), chunk_work(0, 640), chunk_work(30_000, 2000, 50, 90_000)):
        assert timing.step_s(work) == pytest.approx(step_s(work), rel=0.01)
    assert timing.request_s(1000) == pytest.approx(REQUEST_S, rel=0.01)


def test_a_lone_request_takes_the_sum_of_its_steps():
    made = prepare(num_prompts=1, input_tokens="10000", output_tokens="101")
    summary = simulate(*made, 0, 1).run.summary
    prefill_s = step_s(chunk_work(0, 8192)) + step_s(chunk_work(8192, 1808))
    assert summary.ttft.max == pytest.approx(REQUEST_S + LAUNCH_S + prefill_s, rel=0.005)
    assert summary.tpot.max == pytest.approx(step_s(Work(1, 10_050)), rel=0.005)
    assert summary.output_tokens == 101


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_light_tenant_waits_for_one_step_of_a_flood_and_not_for_its_queue(prefill):
    def longest_wait(heavy, light):
        flags = {"request_rate": 200, "duration": 1, "input_tokens": "4000", "output_tokens": "4"}
        setup, flood = prepare(workers={"local_prefill_tokens": 0}, **flags)
        cluster = Cluster(setup, flood, prefill, 1, heavy)
        trickle = WorkloadOptions(request_rate=5, duration=2, input_tokens="32", output_tokens="4")
        records = cluster.offer(Workload(trickle), light)
        cluster.run_until()
        assert all(record.ended for record in cluster.records)
        return max(record.ttft for record in records)

    bound = step_s(chunk_work(0, 8192)) + 2 * (REQUEST_S + LAUNCH_S + step_s(chunk_work(0, 32)))
    assert (
        longest_wait(Claim("heavy"), Claim("light")) <= bound < longest_wait(Claim(), Claim()) / 10
    )


def test_a_slow_link_delays_the_second_token_by_the_bytes_of_pages_and_slot():
    workers = {"link_gb_per_s": 0.5, "local_prefill_tokens": 0}
    setup, workload = prepare(workers=workers, num_prompts=1, input_tokens="640")
    size = 10 * setup.layout.page_bytes + setup.layout.slot_bytes
    gap = simulate(setup, workload, 1, 1).run.summary.gap
    assert gap.max == pytest.approx(size / 0.5e9 + gap.p50, abs=0.002)


@pytest.mark.parametrize("prefill", [0, 1])
def test_runs_of_decode_steps_give_the_figures_of_single_steps(monkeypatch, prefill):
    made = prepare(num_prompts=150, request_rate=20, input_tokens="200..3000", output_tokens="150")
    quick = simulate(*made, prefill, 1).run.summary
    monkeypatch.setattr(engine, "MAX_RUN", 1)
    exact = simulate(*made, prefill, 1).run.summary
    assert quick.tpot.mean == pytest.approx(exact.tpot.mean, rel=0.02)
    assert quick.gap.p99 == pytest.approx(exact.gap.p99, rel=0.1)
    assert quick.ttft.mean == pytest.approx(exact.ttft.mean, rel=0.1)


@pytest.mark.parametrize("slot", [made_up_profile().slot, ()], ids=["hybrid", "attention only"])
def test_a_fleet_that_is_short_of_memory_ends_every_request_and_leaks_nothing(slot):
    workers = {"kv_cache_tokens": 16_000, "state_slots": 12}
    flags = AGENTS | {"output_tokens": "1..900", "prefix_tokens": 2000}
    setup, workload = prepare(
        made_up_profile(slot=slot), workers, num_prompts=200, request_rate=90, **flags
    )
    cluster = Cluster(setup, workload, 2, 2)
    cluster.run_until()
    wanted = sum(turn.output_tokens for each in workload for turn in each.turns)
    assert sum(record.output_tokens for record in cluster.records) == wanted
    assert sum(sum(record.repeats) + 1 for record in cluster.records) == wanted
    loads = [worker.load() for worker in cluster.workers.values()]
    assert sum(load.preemptions for load in loads) and cluster.handoffs and cluster.pushes
    for pool in [load.pages for load in loads] + [load.slots for load in loads]:
        assert pool.free + pool.cached == pool.total


def test_placement_by_checkpoints_computes_less_than_taking_turns():
    computed = {}
    for policy in ("checkpoints", "round-robin"):
        made = prepare(
            workers={"routing_policy": policy}, num_prompts=200, request_rate=20, **AGENTS
        )
        computed[policy] = simulate(*made, 0, 4).prefilled_tokens
    assert computed["checkpoints"] < 0.6 * computed["round-robin"]


def test_workers_join_and_drain_in_the_middle_of_a_run():
    cluster = Cluster(*prepare(num_prompts=200, request_rate=20), 1, 1)
    cluster.run_until(3)
    old, new = list(cluster.workers.values()), cluster.add_worker("decode")
    assert any(worker.load().running for worker in old)
    for worker in old:
        cluster.drain(worker)
    cluster.run_until()
    assert list(cluster.workers) == [new.id]
    assert [record.output_tokens for record in cluster.records] == [128] * 200


@pytest.fixture
def run_plan(tmp_path, capsys):
    made_up_profile().write(tmp_path / "profile.json")

    def run_plan(fleet=None, workers=None, **flags):
        workers = WorkerModelOptions(profile=str(tmp_path / "profile.json"), **workers or {})
        wanted = RunOptions(json=str(tmp_path / "plan.json"))
        status = plan(workers, PlanOptions(**fleet or {}), WorkloadOptions(**flags), wanted)
        return status, capsys.readouterr().out.splitlines()[-1]

    return run_plan


def test_the_plan_says_when_colocated_serving_is_cheaper(run_plan):
    status, advice = run_plan(request_rate=2, num_prompts=40, slo="ttft_p99<1s,tpot_p99<30ms")
    assert status == 0
    assert advice.startswith("Colocated serving is cheaper: --prefill 0 --decode 1.")


@pytest.mark.thorough
def test_the_plan_splits_for_a_tight_gap_and_no_smaller_fleet_holds(run_plan, tmp_path):
    flags = {"request_rate": 12, "num_prompts": 80, "input_tokens": "6000", "output_tokens": "300"}
    flags["slo"] = "ttft_p99<1s,gap_p99<7ms"
    status, advice = run_plan(**flags)
    assert (status, advice[:25]) == (0, "A split fleet is cheaper:")
    prefill, _, _, decode, _ = read_report(tmp_path / "plan.json").runs[0].name.split()
    fewer = int(prefill) + int(decode) - 1
    assert not any(simulate(*prepare(**flags), n, fewer - n).run.held for n in range(fewer))


def test_a_sweep_too_short_to_reach_its_rate_claims_no_limit(tmp_path, capsys):
    made_up_profile().write(path := tmp_path / "profile.json")
    flags = WorkloadOptions(num_prompts=40, request_rate=50, turns="20", slo="ttft_p99<1s")
    plan(
        WorkerModelOptions(profile=str(path)), PlanOptions(decode=1), flags, RunOptions(sweep=True)
    )
    said = capsys.readouterr().out
    assert "several conversations long" in said
    assert "The limit was not found" in said


def test_the_plan_fails_for_an_slo_that_no_fleet_can_hold(run_plan):
    found = run_plan({"max_workers": 4}, request_rate=2, num_prompts=10, slo="tpot_p50<1ms")
    assert found == (1, "No fleet of up to 4 workers holds the SLO.")
    with pytest.raises(SetupError, match="A request has 1152 tokens, and a worker takes 640"):
        run_plan({"decode": 1}, {"kv_cache_tokens": 640})


@pytest.mark.parametrize("prefill", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_tiers_spare_a_cramped_fleet_from_computing_histories_again(prefill):
    def computed(**workers):
        flags = AGENTS | {"prefixes": 12, "concurrency": 12, "num_prompts": 60}
        return simulate(*prepare(workers=workers, **flags), prefill, 1).prefilled_tokens

    ideal, cramped = computed(), {"kv_cache_tokens": 24_000}
    assert computed(**cramped) > 2 * ideal
    assert computed(**cramped, kv_offloading_size=32) <= 1.05 * ideal
    assert computed(**cramped, kv_offloading_size=2) > 1.5 * ideal
    assert computed(**cramped, kv_offloading_size=2, disk_cache_size=64) <= 1.05 * ideal
