"""The three commands against a real engine and a real server."""

import pytest

from baton_loadtest.report import read_report
from baton_loadtest.simulator.measure import profile_engine
from baton_loadtest.simulator.profile import read_profile
from tests.engine.driver import Driver
from tests.support.servers import baton, serve


@pytest.fixture(scope="module")
def server(qwen_folder):
    # A small budget and few seats, so that requests wait through many steps.
    with serve(qwen_folder, "--max-num-seqs", 2, "--max-num-batched-tokens", 64) as client:
        yield client


def test_the_cached_share_agrees_with_the_workers_though_requests_wait(server, tmp_path):
    before = server.total("prefilled_tokens")
    flags = ["--scenario", "agent", "--length-scale", 0.03, "--time-scale", 0.01, "--turns", 3]
    flags += ["--concurrency", 6, "--num-prompts", 18, "--vocab", 1000, "--slo", "cached>50%"]
    done = baton("loadtest", server.url, *flags, "--json", tmp_path / "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = read_report(tmp_path / "run.json").runs[0].summary
    computed = round(summary.prompt_tokens * (1 - summary.cached_share))
    assert computed == server.total("prefilled_tokens") - before

    means = {name: latency.mean for name, latency in summary.phases.items()}
    assert list(means) == ["preparing", "queue", "prefill", "handoff", "decode"]
    assert means["queue"] > 0 and summary.e2e.mean / 2 < sum(means.values()) <= summary.e2e.mean
    assert summary.handed_off_share == server.total("accepted_jobs", "prefill") / 18
    assert "Handed off" in done.stdout and "In the server: queue" in done.stdout


def test_a_measured_profile_can_be_planned_with(server, qwen_folder, tmp_path):
    driver = Driver(qwen_folder, max_model_len=700, max_num_seqs=8, max_num_batched_tokens=200)
    before = driver.generate([5, 6, 7] * 30, 4).tokens
    profile_engine(driver.engine, "small").write(path := tmp_path / "profile.json")
    assert driver.generate([5, 6, 7] * 30, 4).tokens == before

    done = baton("profile", qwen_folder, "--url", server.url, "--output", path)
    assert done.returncode == 0, done.stderr
    profile = read_profile(str(path))
    assert [each.cached_tokens for each in profile.requests] == [56, 592]
    assert any(each.work.history for each in profile.steps)
    assert any(each.work.rows and not each.work.chunks for each in profile.steps)

    done = baton("plan", path, "--scenario", "smoke", "--slo", "e2e_p99<600s")
    assert done.returncode == 0, done.stderr
    assert "--prefill 0 --decode 1" in done.stdout
