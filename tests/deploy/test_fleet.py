"""One loaded fleet, as an operator sees it: through Prometheus, the planner, status and doctor."""

import contextlib
import json
import re
import time
from bisect import bisect_left
from types import SimpleNamespace

import httpx
import pytest

from baton_planner.routers import Routers
from baton_router.metrics import BUCKETS
from dashboards.generate import files
from tests.support.adapters import write_adapter
from tests.support.chart import render, tool
from tests.support.faulty import start_faulty
from tests.support.reference import random_prompt
from tests.support.servers import (
    ROOT,
    Process,
    baton,
    free_port,
    route,
    start_redis,
    wait_until,
)

FLEET = "serving/baton"
TOKEN = {"BATON_FLEET_TOKEN": "a-token"}
REQUESTS = 100
KEY = "a-tenants-key"


@pytest.fixture(scope="module")
def fleet(shallow_folder, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(start_redis())
        env, ports, workers = TOKEN | {"BATON_REDIS": redis.url}, {}, {}
        adapter = write_adapter(shallow_folder, tmp_path_factory.mktemp("adapter"))
        for role in "prefill", "decode":
            ports[role] = free_port()
            flags = "--http-port", ports[role], "--speculative-config", '{"method": "ngram"}'
            flags += "--enable-lora", f"--lora-modules=tuned={adapter}"
            options = {"folder": tmp_path_factory.mktemp(role), "env": env}
            worker = start_faulty(role, shallow_folder, *flags, **options)
            workers[role] = stack.enter_context(worker)
        keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
        tenant = {"name": "team", "keys": [KEY], "max_concurrent_requests": 1000}
        keys.write_text(json.dumps({"version": 1, "tenants": [tenant]}))
        flags = "--local-prefill-tokens", 0, "--keys-file", keys, "--admin-key", KEY
        router = stack.enter_context(route(shallow_folder, [], *flags, env=env, wait=False))
        router.http.headers["Authorization"] = f"Bearer {KEY}"
        router.process.wait_for(lambda: router.ready(2))
        ports["router"] = int(router.url.rpartition(":")[2])
        yield SimpleNamespace(router=router, workers=workers, ports=ports, env=env)


@pytest.fixture(scope="module")
def observed(fleet, tmp_path_factory):
    """Prometheus has scraped the fleet before, during and after one load test."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    monitor = render({"monitoring": {"podMonitor": True}})["PodMonitor", "baton-metrics"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"] == FLEET
    targets = [
        {"targets": [f"127.0.0.1:{number}"], "labels": {"fleet": FLEET, "pod": name}}
        for name, number in fleet.ports.items()
    ]
    job = {"job_name": "baton", "scrape_interval": "1s", "static_configs": targets}
    (folder / "config.json").write_text(json.dumps({"scrape_configs": [job]}))
    command = [tool("prometheus"), f"--config.file={folder}/config.json"]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]

    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def query(text, window="1m"):
        text = (
            text.replace("$fleet", FLEET)
            .replace("$model", ".*")
            .replace("$__rate_interval", window)
        )
        answer = http.get("/api/v1/query", params={"query": text}).json()
        assert answer["status"] == "success", (text, answer)
        return [float(each["value"][1]) for each in answer["data"]["result"]]

    with http, Process(command) as prometheus:
        prometheus.wait_for_output("Server is ready")
        began = time.monotonic()
        wait_until(lambda: query("up") == [1, 1, 1], 60)
        assert fleet.router.http.post("/v1/completions", json={}).status_code == 400
        fleet.router.complete([1000] * 100, 24, logit_bias={1000: 100})  # every draft is right
        done = baton(
            *("loadtest", fleet.router.url, "--num-prompts", REQUESTS, "--concurrency", 4),
            *("--input-tokens", "100..600", "--output-tokens", 24, "--vocab", 2048),
            *("--json", folder / "report.json", "--api-key", KEY),
        )
        assert done.returncode == 0, done.stdout + done.stderr
        counted = 'baton_requests_total{outcome="completed"}'
        wait_until(lambda: query(counted) == [REQUESTS + 1])
        report = json.loads((folder / "report.json").read_text())["runs"][0]["summary"]
        yield SimpleNamespace(
            query=lambda text: query(text, f"{int(time.monotonic() - began) + 5}s"), report=report
        )


def panels():
    for path in sorted((ROOT / "dashboards").glob("*.json")):
        yield from json.loads(path.read_text())["panels"]


def test_the_dashboards_are_those_that_the_generator_writes_and_the_chart_ships():
    assert {path: path.read_text() for path in files()} == files(), "run `make dashboards`"
    shipped = render({"monitoring": {"dashboards": True}})["ConfigMap", "baton-dashboards"]["data"]
    assert shipped == {path.name: text for path, text in files().items()}


def test_every_query_of_every_panel_returns_numbers(observed):
    queries = [target["expr"] for panel in panels() for target in panel["targets"]]
    assert len(queries) > 40
    assert [text for text in queries if not any(v >= 0 for v in observed.query(text))] == []


@pytest.mark.parametrize("title", ["TTFT", "TPOT"])
def test_the_dashboards_quantiles_are_within_a_bucket_of_the_load_tests(observed, title):
    (panel,) = (panel for panel in panels() if panel["title"] == title)
    for target in panel["targets"]:
        (shown,) = observed.query(target["expr"])
        measured = observed.report[title.lower()][target["legendFormat"]]
        print(title, target["legendFormat"], shown, measured)
        assert abs(bisect_left(BUCKETS, shown) - bisect_left(BUCKETS, measured)) <= 1


def test_the_phases_of_a_request_add_up_to_its_time(observed):
    (panel,) = (panel for panel in panels() if panel["title"] == "A request's time")
    phases = [observed.query(target["expr"])[0] for target in panel["targets"]]
    (whole,) = observed.query("sum(baton_e2e_seconds_sum) / sum(baton_e2e_seconds_count)")
    assert sum(phases) == pytest.approx(whole, rel=0.2)


def test_every_series_that_an_alert_reads_exists(observed):
    values = {"monitoring": {"alerts": True}, "secrets": {"keysFile": "keys"}}
    rules = render(values)["PrometheusRule", "baton-alerts"]["spec"]
    expressions = " ".join(rule["expr"] for group in rules["groups"] for rule in group["rules"])
    selectors = set(re.findall(r"baton_\w+\{[^}]*\}", expressions))
    assert len(selectors) > 10
    assert [selector for selector in selectors if not observed.query(selector)] == []


def test_the_planner_reads_what_happened_since_it_last_asked(fleet):
    routers = Routers((f"localhost:{fleet.ports['router']}", f"127.0.0.1:{free_port()}"))
    assert routers.read(0) == [None]
    fleet.router.complete_all([random_prompt(300, seed) for seed in range(3)])
    fleet.router.assert_clean()
    (reading,) = routers.read(1)
    assert reading.ttft.total() == reading.tpot.total() == 3
    prefill, decode = reading.pools["prefill"], reading.pools["decode"]
    assert (prefill.ready, prefill.prefilled_tokens, prefill.fullness) == (1, 900, 0)
    assert prefill.tokens_per_s > 0
    assert (decode.ready, decode.prefilled_tokens) == (1, 0)

    with fleet.router.abandoned(fleet.router.body([1000], max_tokens=10_000)):
        wait_until(lambda: fleet.router.total("running", "decode") == 1)
        (reading,) = routers.read(2)
    assert (reading.pools["decode"].running, reading.pools["decode"].fullness) == (1, 1 / 64)
    assert reading.tpot.total() == 0


def test_status_shows_each_worker(fleet):
    fleet.router.assert_clean()
    done = baton("status", "--url", fleet.router.url, env={"BATON_ADMIN_KEY": KEY})
    rows = [line.split() for line in done.stdout.splitlines()]
    for worker in fleet.router.workers():
        revision = worker["fingerprint"]["revision"][:8]
        expected = [worker["id"], worker["address"], "ready", worker["model"], revision, *"000"]
        assert [*expected, f"0/{worker['pages']['total']}", "0/64"] in [row[:10] for row in rows]
    absent = baton("status", "--url", f"http://127.0.0.1:{free_port()}")
    assert absent.returncode == 1 and absent.stderr.startswith("baton: No answer from ")


def test_doctor_reports_the_machine_and_moves_a_prefix_between_the_pools(fleet):
    before = fleet.router.total("received_bytes")
    done = baton("doctor", "--tokens", 512, env=fleet.env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"GPU", "RDMA", "Kernels"} < {line.split()[0] for line in done.stdout.splitlines()}
    size = re.search(r"prefill-\w+ to decode-\w+: (\S+) MB at .*checksums equal", done.stdout)[1]
    fleet.router.assert_clean()
    moved = fleet.router.total("received_bytes") - before
    assert moved / 3e6 == pytest.approx(float(size), abs=0.05)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--min-gb-per-s", 1000], "under 1000"), (["--fleet-token", "x"], "token is wrong")],
)
def test_doctor_fails_on_a_slow_link_or_a_refusal(fleet, flags, complaint):
    done = baton("doctor", "--no-machine", "--tokens", 128, *flags, env=fleet.env)
    assert done.returncode == 1
    assert re.search(f"^FAIL .*{complaint}", done.stdout, re.M)


def test_doctor_notices_bytes_that_land_in_the_wrong_place(fleet):
    with fleet.workers["prefill"].faults.on("scramble"):
        addresses = [worker.address for worker in fleet.workers.values()]
        flags = [part for address in addresses for part in ("--workers", address)]
        done = baton("doctor", "--no-machine", "--tokens", 512, *flags, env=TOKEN)
    assert done.returncode == 1
    assert "the checksums differ" in done.stdout
