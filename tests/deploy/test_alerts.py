"""Each alert, under promtool: it fires on its own fault, and on no other."""

import json
import re
import subprocess

import pytest

from baton_router.metrics import BUCKETS
from tests.support.chart import CHART, render, tool
from tests.support.servers import ROOT

FLEET = "serving/baton"
MINUTES = 100
ONSET = 60


def counter(rate, later=None, until=MINUTES - ONSET):
    """It rises by `rate` each minute, and by `later` for `until` minutes from the onset."""
    steps = [rate] * ONSET + [rate if later is None else later] * until + [rate] * MINUTES
    return " ".join(str(sum(steps[:minute])) for minute in range(MINUTES + 1))


def gauge(value, later, until=MINUTES):
    return " ".join(map(str, ([value] * ONSET + [later] * until + [value] * MINUTES)[:MINUTES]))


PREFILLED = 'fleet_prefilled_tokens_total{role="%s"}'
IDLE = {PREFILLED % "prefill": counter(30_000, 0)}
STALLING = {PREFILLED % "decode": counter(3000, 36_000)}
HEALTHY = {
    'ttft_seconds_bucket{le="2.0"}': counter(995),
    "ttft_seconds_count{}": counter(1000),
    'tpot_seconds_bucket{le="0.05"}': counter(995),
    "tpot_seconds_count{}": counter(1000),
    'requests_total{outcome="completed"}': counter(1000),
    'requests_total{outcome="failed"}': counter(1),
    'requests_total{outcome="shed"}': counter(1),
    'handoff_seconds_bucket{le="0.1"}': counter(950),
    'handoff_seconds_bucket{le="5.0"}': counter(1000),
    'handoff_seconds_bucket{le="+Inf"}': counter(1000),
    'handoffs_total{outcome="ok"}': counter(1000),
    'handoffs_total{outcome="failed"}': counter(10),
    'resumes_total{cause="lost_worker"}': counter(0),
    'resumes_total{cause="draining"}': counter(5),
    'fleet_workers{role="decode",state="ready"}': gauge(2, 2),
    'fleet_workers{role="decode",state="stalled"}': gauge(0, 0),
    'fleet_workers{role="decode",state="foreign"}': gauge(0, 0),
    'fleet_workers{role="prefill",state="ready"}': gauge(1, 1),
    'fleet_prefill_tokens_per_second{role="prefill"}': gauge(1000, 1000),
    'fleet_prefill_tokens_per_second{role="decode"}': gauge(1000, 1000),
    PREFILLED % "prefill": counter(30_000),
    PREFILLED % "decode": counter(3000),
    "redis_up{}": gauge(1, 1),
    "keys_file_ok{}": gauge(1, 1),
    "sequences{}": gauge(3, 3),
}

FAST = '"BatonSloBurnFast",severity="critical",slo='
SLOW = '"BatonSloBurnSlow",severity="warning",slo='

# What changes, minutes after the onset, and the alerts that then fire.
CASES = {
    "healthy": ({}, 30, []),
    "slow first tokens": (
        {'ttft_seconds_bucket{le="2.0"}': counter(995, 100)},
        15,
        [FAST + '"ttft"', SLOW + '"ttft"'],
    ),
    "a burn that is over": (
        {'ttft_seconds_bucket{le="2.0"}': counter(995, 0, 12)},
        25,
        [SLOW + '"ttft"'],
    ),
    "a long mild burn": (
        {'tpot_seconds_bucket{le="0.05"}': counter(900)},
        0,
        [SLOW + '"tpot"'],
    ),
    "errors": (
        {'requests_total{outcome="failed"}': counter(1, 1000)},
        15,
        [FAST + '"errors"', SLOW + '"errors"'],
    ),
    "slow handoffs": (
        {'handoff_seconds_bucket{le="0.1"}': counter(950, 500)},
        20,
        ['"BatonHandoffsSlow",severity="warning"'],
    ),
    "failing handoffs": (
        {'handoffs_total{outcome="failed"}': counter(10, 200)},
        20,
        ['"BatonHandoffsFailing",severity="warning"'],
    ),
    "one lost worker": ({'resumes_total{cause="lost_worker"}': counter(0, 50, 1)}, 9, []),
    "lost workers": (
        {'resumes_total{cause="lost_worker"}': counter(0, 5)},
        20,
        ['"BatonStreamsResumed",severity="warning"'],
    ),
    "shedding": (
        {'requests_total{outcome="shed"}': counter(1, 100)},
        10,
        ['"BatonShedding",severity="warning"'],
    ),
    "a stall that was mended": (
        {'fleet_workers{role="decode",state="stalled"}': gauge(0, 1, 1)},
        5,
        ['"BatonEngineStalled",role="decode",severity="warning"'],
    ),
    "an idle pool beside a stalling one": (
        IDLE | STALLING,
        20,
        ['"BatonPrefillPoolIdle",role="decode",severity="warning"'],
    ),
    "an idle pool in a quiet hour": (IDLE, 20, []),
    "a busy pool beside a stalling one": (STALLING, 20, []),
    "a fleet with no prefill pool": (
        IDLE | STALLING | {'fleet_workers{role="prefill",state="ready"}': gauge(1, 0)},
        20,
        [],
    ),
    "a rollout to another model": (
        {'fleet_workers{role="decode",state="foreign"}': gauge(0, 1, 20)},
        19,
        [],
    ),
    "a worker of another model": (
        {'fleet_workers{role="decode",state="foreign"}': gauge(0, 1)},
        35,
        ['"BatonForeignWorker",role="decode",severity="warning"'],
    ),
    "no decode worker": (
        {'fleet_workers{role="decode",state="ready"}': gauge(2, 0)},
        3,
        ['"BatonNoDecodeWorker",severity="critical"'],
    ),
    "no router": ({"sequences{}": gauge(3, "_")}, 15, ['"BatonNoRouter",severity="critical"']),
    "a restart of Redis": ({"redis_up{}": gauge(1, 0, 1)}, 1, []),
    "no Redis": ({"redis_up{}": gauge(1, 0)}, 3, ['"BatonRedisDown",severity="warning"']),
    "a bad keys file": (
        {"keys_file_ok{}": gauge(1, 0)},
        3,
        ['"BatonKeysFileBad",severity="warning"'],
    ),
}


def rules(**values):
    manifests = render({"monitoring": {"alerts": True}, "secrets": {"keysFile": "keys"}} | values)
    return manifests["PrometheusRule", "baton-alerts"]["spec"]


@pytest.fixture(scope="module")
def alerts():
    return [rule for group in rules()["groups"] for rule in group["rules"] if "alert" in rule]


def assert_fire(groups, cases, folder):
    """Each case is all the series, minutes after the onset, and the alerts that then fire."""
    tests = []
    for name, (every, minutes, expected) in cases.items():
        inputs = [
            {"series": "baton_" + series.replace("{", f'{{fleet="{FLEET}",'), "values": values}
            for series, values in every.items()
        ]
        firing = {
            "expr": 'sum without (alertstate) (ALERTS{alertstate="firing"})',
            "eval_time": f"{ONSET + minutes}m",
            "exp_samples": [
                {"labels": f'{{fleet="{FLEET}",alertname={labels}}}', "value": 1}
                for labels in expected
            ],
        }
        tests.append(
            {"name": name, "interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
        )
    (folder / "rules.json").write_text(json.dumps(groups))
    (folder / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))
    command = [tool("promtool"), "test", "rules", "test.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_on_its_own_fault_and_no_other(tmp_path):
    cases = {name: (HEALTHY | changes, *rest) for name, (changes, *rest) in CASES.items()}
    assert_fire(rules(), cases, tmp_path)


@pytest.mark.thorough
def test_of_two_models_an_alert_names_the_one_at_fault_by_its_own_target(tmp_path):
    def of(model, every):
        return {name.replace("{", f'{{model="{model}",'): each for name, each in every.items()}

    def at_half_a_second(every):
        return {name.replace('le="2.0"', 'le="0.5"'): each for name, each in every.items()}

    cases = {}
    for name, (changes, minutes, expected) in CASES.items():
        if not re.search(r"redis_up|keys_file|sequences|foreign", " ".join(changes)):
            every = of("someone/model", HEALTHY) | of("small", at_half_a_second(HEALTHY | changes))
            cases[name] = every, minutes, [f'{labels},model="small"' for labels in expected]
    small = {"name": "small", "model": "someone/small", "slo": {"ttftSeconds": 0.5}}
    assert_fire(rules(models=[small]), cases, tmp_path)


def test_every_alert_has_a_case_and_a_section_of_the_runbook(alerts):
    sections = re.findall(r"^## (Baton\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert sorted(sections) == sorted(rule["alert"] for rule in alerts)
    for rule in alerts:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"
        assert rule["alert"] in str(CASES)


def test_a_target_counts_as_the_next_bound_of_the_routers_histogram():
    listed = re.search(r"\$bounds := list ([^}]+)", (CHART / "templates/alerts.yaml").read_text())
    assert list(map(float, listed[1].split())) == BUCKETS
    text = json.dumps(rules(slo={"ttftSeconds": 4, "tpotSeconds": 0.025}))
    assert set(re.findall(r'le=~\\"([^\\]+)', text)) == {"5([.]0)?", "0[.]03([.]0)?"}
