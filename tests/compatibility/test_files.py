"""Reports, profiles and scenarios of version 1 open whole. The release wrote or ran each one."""

import json
import tomllib

import msgspec
import pytest

from baton_loadtest.options import WorkloadOptions
from baton_loadtest.report import read_report
from baton_loadtest.scenario import with_scenario
from baton_loadtest.simulator.profile import read_profile
from tests.compatibility.surface import RECORDED
from tests.support.servers import baton

PROFILE = RECORDED / "profile.json"
SCENARIOS = ["scenario.toml", "replay.toml", "prompts.toml"]


def leaves(value, path=()):
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("measured.json", read_report),
        ("simulated.json", read_report),
        ("profile.json", read_profile),
    ],
)
def test_every_value_of_a_report_or_a_profile_is_read(name, read):
    written = dict(leaves(json.loads((RECORDED / name).read_text())))
    opened = dict(leaves(json.loads(msgspec.json.encode(read(str(RECORDED / name))))))
    del written["version",]
    assert {path: opened.get(path, "lost") for path in written} == written


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_key_of_a_scenario_is_read(name):
    written = tomllib.loads((RECORDED / name).read_text())
    del written["version"]
    written |= {key: str(RECORDED / written[key]) for key in written.keys() & {"trace", "prompts"}}
    options = with_scenario(WorkloadOptions(scenario=str(RECORDED / name)))
    assert {key: getattr(options, key) for key in written} == written


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_plan_runs_on_them_and_shows_old_reports_beside_its_own(name, tmp_path):
    flags = ["--decode", 1, "--scenario", RECORDED / name, "--slo", "e2e_max<3600s"]
    reports = [RECORDED / "measured.json", RECORDED / "simulated.json"]
    flags += [part for report in reports for part in ("--compare", report)]
    done = baton("plan", PROFILE, *flags, "--html", tmp_path / "page.html")
    assert done.returncode == 0, done.stdout + done.stderr
    page = (tmp_path / "page.html").read_text()
    for report in reports:
        assert json.loads(report.read_text())["runs"][0]["target"] in page
