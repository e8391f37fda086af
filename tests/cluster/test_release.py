"""One release's life. One node gets a made-up resource that stands in for GPUs."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.cluster.release import SEATS, load, stream, writers_of
from tests.support.reference import random_prompt

GPU = "baton.test/gpu"


def weights(release, name):
    return {"offline": True, "volume": release.volume(**{name: "model"}), "subPath": "model"}


def set_gpus(release, count):
    node = release.get("nodes", "-l", "!node-role.kubernetes.io/control-plane")["items"]
    node = (node or release.get("nodes")["items"])[0]["metadata"]["name"]
    patch = json.dumps({"status": {"capacity": {GPU: count}, "allocatable": {GPU: count}}})
    release.kubectl("patch", "node", node, "--subresource=status", "--patch", patch)


@pytest.fixture(scope="module")
def release(uninstalled):
    values = uninstalled.values() | {"model": "/weights", "weights": weights(uninstalled, "first")}
    values["worker"]["env"] = {"PYTHONPATH": "/weights"}
    values["worker"]["resources"] = values["worker"]["resources"] | {"limits": {GPU: 1}}
    set_gpus(uninstalled, "3")  # one for each worker, and none to spare
    try:
        uninstalled.install(values)
        yield uninstalled
    finally:
        set_gpus(uninstalled, None)


def test_a_chat_through_the_ingress_is_handed_off_and_logged_by_all_three(release):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}
    with release.client() as client:
        response = client.post("/v1/chat/completions", json=body)
    assert response.json()["usage"]["completion_tokens"] == 8
    assert response.headers["x-baton-prefill"].startswith("prefill-")
    request = response.headers["x-request-id"]
    for component in "router", "prefill", "decode":
        assert any(line.get("request") == request for line in release.logs(component)), component


def test_the_ingress_wants_a_key_and_hides_the_admin_routes(release):
    with release.client(key="wrong") as client:
        assert client.get("/v1/models").status_code == 401
        assert client.get("/admin/workers").status_code == 404
        assert client.get("/metrics").status_code == 404


def test_a_misspelt_value_fails_the_upgrade(release):
    done = release.upgrade({"decode": {"replica": 3}}, check=False)
    assert done.returncode and "replica" in done.stderr


def test_a_slow_stream_arrives_as_sent_and_saturated_engines_are_left_alone(release):
    with release.client() as client, ThreadPoolExecutor() as pool:
        slow = pool.submit(stream, client, random_prompt(70), 4000, seconds=90)
        with load(release, [100] * 3 * SEATS):
            slow = slow.result()
    assert slow.error is None
    assert slow.times[-1] - slow.times[0] > 90
    assert len(slow.times) > len(slow.tokens) / 2
    assert max(after - before for before, after in pairwise(slow.times[2:])) < 10
    assert set((release.restarts("decode") | release.restarts("prefill")).values()) == {0}


@pytest.mark.parametrize("component", ["decode", "prefill", "router", "redis"])
def test_no_stream_is_lost_when_a_deployment_restarts(release, models, component):
    before = release.pods(component)
    with load(release) as streams:
        release.kubectl("rollout", "restart", f"deployment/baton-{component}")
        release.settle()
    assert not before.keys() & release.pods(component).keys()
    assert "quarantined" not in release.in_router("baton", "status")
    assert writers_of(streams, models) == {"first"}


def test_no_stream_is_lost_when_a_decode_pod_is_deleted_by_force(release, models):
    with load(release) as streams:
        pod = release.busiest_decode_pod()
        # Stopped first, because even a forced deletion would give it a moment to drain.
        stop = "import psutil; [p.suspend() for p in psutil.process_iter() if p.name() == 'baton']"
        release.kubectl("exec", pod, "--", "python", "-I", "-c", stop)
        release.kubectl("delete", "pod", pod, "--force", "--grace-period=0")
        release.settle()
    assert any("resumes at token" in line["message"] for line in release.logs("router"))
    assert writers_of(streams, models) == {"first"}


def test_a_frozen_engine_fails_its_probe_and_its_streams_go_on(release, models):
    with load(release) as streams:
        pod = release.busiest_decode_pod()
        release.kubectl("exec", pod, "--", "touch", "/tmp/freeze")
        release.wait(lambda: release.restarts("decode")[pod] == 1, 180)
        release.settle()
    assert sum(release.restarts("decode").values()) == 1
    assert writers_of(streams, models) == {"first"}


def test_no_request_fails_while_the_revision_changes(release, models):
    secret = release.get("secret", "baton-fleet")["data"]
    with load(release) as streams:
        release.upgrade({"weights": weights(release, "second")})
        release.settle()
    assert writers_of(streams, models) == {"first", "second"}
    assert release.get("secret", "baton-fleet")["data"] == secret


def test_no_request_fails_while_a_broken_image_is_rolled_out_and_back(release, models):
    def stuck():
        return all("Image" in json.dumps(waits(each)) for each in ("router", "prefill", "decode"))

    def waits(component):
        pods = release.pods(component).values()
        return [c["state"] for pod in pods for c in pod["status"].get("containerStatuses", [])]

    with load(release) as streams:
        release.upgrade({"image": {"tag": "no-such-tag", "pullPolicy": "Never"}})
        release.wait(stuck)
        count = len(streams)
        release.wait(lambda: len(streams) > count + 10)
        release.helm("rollback", "baton")
        release.settle()
    assert writers_of(streams, models) == {"second"}


def test_helm_test_passes_and_fails_on_an_impossible_slo_or_bandwidth(release):
    report = release.helm("test", "baton", "--logs").stdout
    print(report)
    assert report.count("checksums equal") == 2

    release.upgrade({"slo": {"tpotSeconds": 0.001}})
    assert release.helm("test", "baton", check=False).returncode
    assert release.get("pod", "baton-test-transfer")["status"]["phase"] == "Succeeded"
    assert "tpot_p99" in release.kubectl("logs", "baton-test-slo")

    release.upgrade({"slo": {"tpotSeconds": 3}, "test": {"minGigabytesPerSecond": 1000}})
    assert release.helm("test", "baton", check=False).returncode
    assert "under 1000" in release.kubectl("logs", "baton-test-transfer")


def test_the_planner_grows_the_decode_pool_and_drains_it_again(release, models):
    set_gpus(release, "4")
    planner = {"enabled": True, "intervalSeconds": 2, "windowSeconds": 10, "scaleDownSeconds": 30}
    before = release.pods("decode").keys()
    release.upgrade(
        {"planner": planner, "decode": {"maxReplicas": 3}, "prefill": {"maxReplicas": 2}}
    )
    release.settle()
    with load(release, [400, 400, 400]) as streams:
        with load(release, [400] * 2 * SEATS):
            release.wait(lambda: release.replicas("decode") == 3, 180)
            # Helm leaves alone what the planner has set.
            release.upgrade({"test": {"requests": 4}})
            release.settle()
            assert release.replicas("decode") == 3
            assert before < release.pods("decode").keys()
        release.wait(lambda: release.replicas("decode") == 2, 300)
        release.settle()
    changes = [line["message"].partition(":")[0] for line in release.logs("planner")]
    assert [change for change in changes if " pool from " in change] == [
        "decode pool from 2 to 3",
        "decode pool from 3 to 2",
    ]
    assert len(writers_of(streams, models)) == 1


def test_uninstalling_leaves_nothing_running(release):
    release.helm("uninstall", "baton", "--wait")
    selector = "app.kubernetes.io/instance=baton"
    kinds = "deployments,services,secrets,ingresses,networkpolicies,poddisruptionbudgets,roles"
    assert release.get(kinds, "-l", selector)["items"] == []
    running = ["-l", selector, "--field-selector=status.phase=Running"]
    release.wait(lambda: not release.get("pods", *running)["items"], 60)
