"""One release's life on the cluster that KUBECONFIG names: `make test-cluster IMAGE=...`.

The tests run in order. They make and delete one namespace, and give one node a made-up resource
that stands in for GPUs. CLUSTER_REDIS_IMAGE, CLUSTER_INGRESS_CLASS and CLUSTER_INGRESS_URL replace
the chart's Redis image, the first IngressClass and the address that the Ingress reports.
"""

import json
import os
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from tests.cluster.release import API_KEY, Release, load, stream
from tests.support.checkpoints import build_qwen
from tests.support.reference import assert_matches, random_prompt

IMAGE = os.environ.get("CLUSTER_IMAGE", "")
GPU = "baton.test/gpu"
SEATS = 8

pytestmark = pytest.mark.skipif(not IMAGE, reason="needs a cluster: make test-cluster IMAGE=...")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two revisions of one model, in shards that each fit into a ConfigMap."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("first", "second")}
    for seed, folder in enumerate(folders.values()):
        build_qwen(folder, sharded=True, seed=seed)
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), folder)
    return folders


def weights(models, name):
    count = len(list(models[name].iterdir()))
    sources = [{"configMap": {"name": f"{name}-{number}"}} for number in range(count)]
    return {"offline": True, "volume": {"projected": {"sources": sources}}}


def set_gpus(release, count):
    node = release.get("nodes", "-l", "!node-role.kubernetes.io/control-plane")["items"]
    node = (node or release.get("nodes")["items"])[0]["metadata"]["name"]
    patch = json.dumps({"status": {"capacity": {GPU: count}, "allocatable": {GPU: count}}})
    release.kubectl("patch", "node", node, "--subresource=status", "--patch", patch)


@pytest.fixture(scope="module")
def release(models, tmp_path_factory):
    release = Release(f"baton-test-{secrets.token_hex(3)}", tmp_path_factory.mktemp("release"))
    release.kubectl("create", "namespace", release.namespace)
    try:
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        release.kubectl("label", "namespace", release.namespace, restricted)
        set_gpus(release, "3")  # one for each worker, and none to spare
        for name, folder in models.items():
            for number, file in enumerate(folder.iterdir()):
                release.kubectl("create", "configmap", f"{name}-{number}", f"--from-file={file}")
        release.kubectl("create", "secret", "generic", "keys", f"--from-literal=api-keys={API_KEY}")
        release.upgrade(values(release, models))
        release.settle()
        release.url = os.environ.get("CLUSTER_INGRESS_URL") or ingress_url(release)
        with release.client() as client:
            release.wait(lambda: client.get("/v1/models").status_code == 200)
        yield release
    finally:
        print(release.kubectl("get", "pods"))
        set_gpus(release, None)
        release.kubectl("delete", "namespace", release.namespace, "--wait=false")


def values(release, models):
    repository, _, tag = IMAGE.rpartition(":")
    small = {"requests": {"cpu": "50m", "memory": "256Mi"}}
    redis = os.environ.get("CLUSTER_REDIS_IMAGE")
    ingress_class = os.environ.get("CLUSTER_INGRESS_CLASS")
    ingress_class = ingress_class or release.get("ingressclasses")["items"][0]["metadata"]["name"]
    return {
        "model": "/weights",
        "weights": weights(models, "first"),
        "image": {"repository": repository, "tag": tag},
        "redis": {"image": redis} if redis else {},
        "ingress": {"className": ingress_class, "host": release.host},
        "secrets": {"apiKeys": "keys"},
        "drainSeconds": 180,
        "slo": {"ttftSeconds": 30, "tpotSeconds": 3},
        "router": {"resources": small, "args": ["--local-prefill-tokens=0"]},
        "worker": {
            "gpu": False,
            "stallSeconds": 20,
            "resources": small | {"limits": {GPU: 1}},
            "args": ["--kv-cache-tokens=32768", "--state-slots=64", f"--max-num-seqs={SEATS}"],
            "env": {"PYTHONPATH": "/weights"},
        },
        "test": {"requests": 8, "replyTokens": 16, "minGigabytesPerSecond": 0.0001},
    }


def ingress_url(release):
    def reported():
        return release.get("ingress", "baton-api")["status"]["loadBalancer"].get("ingress")

    address = release.wait(reported, 120)[0]
    return f"http://{address.get('ip') or address['hostname']}"


def revisions_of(streams, models):
    """The revisions that wrote the streams. Each must be one revision's from start to end."""
    seen = set()
    for prompt, tokens in {(tuple(each.prompt), tuple(each.tokens)) for each in streams}:
        for name, folder in models.items():
            try:
                assert_matches(folder, prompt, tokens)
            except AssertionError:
                continue
            seen.add(name)
            break
        else:
            pytest.fail(f"a reply of {len(tokens)} tokens is neither revision's")
    return seen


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
    assert revisions_of(streams, models) == {"first"}


def test_no_stream_is_lost_when_a_decode_pod_is_deleted_by_force(release, models):
    with load(release) as streams:
        pod = release.busiest_decode_pod()
        # Stopped first, because even a forced deletion would give it a moment to drain.
        stop = "import psutil; [p.suspend() for p in psutil.process_iter() if p.name() == 'baton']"
        release.kubectl("exec", pod, "--", "python", "-I", "-c", stop)
        release.kubectl("delete", "pod", pod, "--force", "--grace-period=0")
        release.settle()
    assert any("resumes at token" in line["message"] for line in release.logs("router"))
    assert revisions_of(streams, models) == {"first"}


def test_a_frozen_engine_fails_its_probe_and_its_streams_go_on(release, models):
    with load(release) as streams:
        pod = release.busiest_decode_pod()
        release.kubectl("exec", pod, "--", "touch", "/tmp/freeze")
        release.wait(lambda: release.restarts("decode")[pod] == 1, 180)
        release.settle()
    assert sum(release.restarts("decode").values()) == 1
    assert revisions_of(streams, models) == {"first"}


def test_no_request_fails_while_the_revision_changes(release, models):
    secret = release.get("secret", "baton-fleet")["data"]
    with load(release) as streams:
        release.upgrade({"weights": weights(models, "second")})
        release.settle()
    assert revisions_of(streams, models) == {"first", "second"}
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
    assert revisions_of(streams, models) == {"second"}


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
    assert len(revisions_of(streams, models)) == 1


def test_uninstalling_leaves_nothing_running(release):
    release.helm("uninstall", "baton", "--wait")
    selector = "app.kubernetes.io/instance=baton"
    kinds = "deployments,services,secrets,ingresses,networkpolicies,poddisruptionbudgets,roles"
    assert release.get(kinds, "-l", selector)["items"] == []
    running = ["-l", selector, "--field-selector=status.phase=Running"]
    release.wait(lambda: not release.get("pods", *running)["items"], 60)
