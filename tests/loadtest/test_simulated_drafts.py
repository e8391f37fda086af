"""Speculation in `baton profile` and `baton plan`."""

import pytest

from baton.errors import SetupError
from baton_loadtest.simulator import engine
from baton_loadtest.simulator.measure import profile_engine
from baton_loadtest.simulator.plan import simulate
from baton_loadtest.simulator.profile import Speculation, Work, read_profile
from baton_loadtest.simulator.timing import Timing
from tests.engine.driver import Driver
from tests.loadtest.profiles import drafting_profile, made_up_profile, step_s
from tests.loadtest.test_simulator import prepare
from tests.support.servers import baton


def summary(length, prefill=0, workers=None, **flags):
    made = prepare(drafting_profile(), {"acceptance_length": length} | (workers or {}), **flags)
    return simulate(*made, prefill, 1).run.summary


def test_the_fit_gives_the_times_of_drafts_that_were_not_measured():
    timing = Timing(drafting_profile())
    for work in Work(23, 100_000, drafts=46), Work(100, 9000, 1, 500, 0, 125_000, 300):
        assert timing.step_s(work) == pytest.approx(step_s(work), rel=0.01)


@pytest.mark.parametrize("length", [2.5, 4])
def test_a_lone_request_gains_the_acceptance_length_in_each_step(length):
    found = summary(length, num_prompts=1, input_tokens="100", output_tokens="8000")
    seconds = step_s(Work(1, 4100, drafts=3))
    assert found.output_tokens == 8000
    assert found.gap.p50 == pytest.approx(seconds, rel=0.02)
    assert found.tpot.mean == pytest.approx(seconds / length, rel=0.04)


@pytest.mark.parametrize(("length", "clients", "pays"), [(1, 1, 0), (1.8, 1, 1), (1.8, 256, 0)])
def test_the_policy_drafts_only_where_it_pays(length, clients, pays):
    flags = {"concurrency": clients, "num_prompts": clients, "input_tokens": "16"}
    flags["output_tokens"] = "20000" if clients == 1 else "600"
    ratio = summary(length, **flags).tpot.mean / summary(None, **flags).tpot.mean
    assert ratio < 0.8 if pays else 0.98 < ratio < 1.05


@pytest.mark.parametrize(("prefill", "pool"), [(1, None), (0, 6000)])
def test_runs_of_steps_with_drafts_give_the_figures_of_single_steps(monkeypatch, prefill, pool):
    flags = {"num_prompts": 40, "request_rate": 20, "input_tokens": "200..3000"}
    flags |= {"output_tokens": "200", "workers": {"kv_cache_tokens": pool}}
    quick = summary(2.7, prefill, **flags)
    monkeypatch.setattr(engine, "MAX_RUN", 1)
    exact = summary(2.7, prefill, **flags)
    assert quick.output_tokens == exact.output_tokens == 40 * 200
    assert quick.tpot.mean == pytest.approx(exact.tpot.mean, rel=0.05)


@pytest.mark.parametrize(
    ("profile", "length", "error"),
    [
        (made_up_profile(), 2, "needs a profile with drafts"),
        (drafting_profile(), 4.1, "at most 4"),
        (made_up_profile(speculation=Speculation("mtp", 3, 9)), 2, "lacks steps with drafts"),
    ],
)
def test_an_acceptance_length_that_the_profile_cannot_give_is_refused(profile, length, error):
    with pytest.raises(SetupError, match=error):
        prepare(profile, {"acceptance_length": length}, num_prompts=1)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_measured_drafts_can_be_planned_with(qwen_head_folder, tmp_path, method):
    config = {"method": method, "num_speculative_tokens": 3}
    sizes = {"max_model_len": 100, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    driver = Driver(qwen_head_folder, speculative_config=config, overlap=False, **sizes)
    profile_engine(driver.engine, "small").write(path := tmp_path / "profile.json")
    profile = read_profile(str(path))
    assert profile.speculation == Speculation(method, 3, 12)
    timed = {(each.work.rows, each.work.drafts) for each in profile.drafted_steps}
    assert timed >= {(1, 1), (1, 3), (4, 4), (4, 12)}
    assert not any(each.work.drafts for each in profile.steps)

    flags = ["--decode", 1, "--num-prompts", 3, "--input-tokens", 20, "--output-tokens", 50]
    assert "give --acceptance-length" in baton("plan", path, *flags).stdout
    done = baton("plan", path, *flags, "--acceptance-length", 2.5)
    assert done.returncode == 0, done.stderr
    assert f"3 drafts by {method}, at an acceptance length of 2.5" in done.stdout
