"""A release of the last version grows, under load, into one that serves a whole team.

CLUSTER_RELEASE_IMAGE is the CPU image of that version.
"""

import contextlib
import json
import os
import re

import pytest

from tests.cluster.release import API_KEY, IMAGE, SEATS, image_values, load, stream, writers_of
from tests.compatibility.checkout import unpack
from tests.support.adapters import adapter_for
from tests.support.reference import random_prompt

RELEASE_IMAGE = os.environ.get("CLUSTER_RELEASE_IMAGE", "")
TENANTS = {
    "search": {"keys": ["search-key"], "weight": 2},
    "support": {"keys": ["support-key"], "models": ["second"], "max_concurrent_requests": 4},
}
# Whose streams run during an upgrade, and for which model.
TRAFFIC = [("search-key", "first"), ("search-key", "tuned"), ("support-key", "second")]
DEPLOYMENTS = ["router", "prefill", "decode", "prefill-second", "decode-second"]

pytestmark = pytest.mark.skipif(
    not RELEASE_IMAGE, reason="needs the last release's image: make test-cluster RELEASE_IMAGE=..."
)


@pytest.fixture(scope="module")
def adapter(models):
    return adapter_for(models["first"])


@pytest.fixture(scope="module")
def references(models, adapter):
    return models | {"tuned": adapter.merged}


@pytest.fixture(scope="module")
def release(uninstalled, tmp_path_factory):
    unpack(old := tmp_path_factory.mktemp("last-release"))
    values = uninstalled.values() | {
        "image": image_values(RELEASE_IMAGE),
        "model": "/weights/first",
        "servedModelNames": ["first"],
        "weights": {"offline": True, "volume": uninstalled.volume(first="first", second="second")},
    }
    values["worker"]["env"] = {"PYTHONPATH": "/weights/first"}
    uninstalled.install(values, chart=old / "deploy/helm/baton")
    return uninstalled


def set_tenants(release, tenants):
    keys = {"version": 1, "tenants": [{"name": name} | each for name, each in tenants.items()]}
    data = {"keys.yaml": json.dumps(keys)}
    release.apply({"kind": "Secret", "metadata": {"name": "tenants"}, "stringData": data})


def listed(release, key):
    with release.client(key) as client:
        return {each["id"] for each in client.get("/v1/models").json().get("data", [])}


def names(release, components):
    return {name for component in components for name in release.pods(component)}


def test_no_stream_is_lost_in_an_upgrade_from_the_last_releases_chart_and_image(release, models):
    with load(release) as streams:
        # Without the old defaults, as most upgrades are. Redis gets new resources, and so restarts.
        release.upgrade({"image": image_values(IMAGE)}, keep="--reset-then-reuse-values")
        release.settle()
    pods = [pod for each in DEPLOYMENTS for pod in release.pods(each).values()]
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == [IMAGE] * 5
    assert writers_of(streams, models) == {"first"}


def test_no_stream_is_lost_while_a_model_an_adapter_and_tenants_are_added(release, models, adapter):
    release.store("tuned", adapter.folder)
    set_tenants(release, TENANTS)
    second = {
        "name": "second",
        "model": "/weights/second",
        "speculativeConfig": {"method": "ngram"},
    }
    second["decode"] = {"replicas": 1, "surge": True}
    values = {
        "models": [second],
        "lora": {"modules": {"tuned": "/adapters/tuned"}},
        "secrets": {"keysFile": "tenants"},
        "worker": {
            "extraVolumes": [{"name": "adapters"} | release.volume(tuned="tuned")],
            "extraVolumeMounts": [{"name": "adapters", "mountPath": "/adapters"}],
        },
    }
    with load(release) as streams:
        release.upgrade(values)
        release.settle()
    # The second model has the first's architecture and tokenizer, so only its name keeps it apart.
    assert writers_of(streams, models) == {"first"}


def test_each_tenant_sees_and_reaches_only_its_models(release, references):
    assert listed(release, "search-key") == {"first", "tuned", "second"}
    assert listed(release, "support-key") == {"second"}
    for key, model in [*TRAFFIC, ("search-key", "second"), (API_KEY, "first")]:
        with release.client(key) as client:
            reply = stream(client, random_prompt(70), 12, model=model)
        assert (reply.error, writers_of([reply], references)) == (None, {model})
    with release.client("support-key") as client:
        for model in "first", "tuned":
            body = {"model": model, "prompt": "Hi"}
            assert client.post("/v1/completions", json=body).status_code in (403, 404)


def test_a_tenants_key_does_not_open_the_adapter_routes_that_the_ingress_passes(release):
    with release.client("search-key") as client:
        response = client.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"})
    assert response.status_code == 401


def test_a_prefix_is_cached_for_one_tenant_and_one_adapter(release):
    def cached(key, model):
        body = {"model": model, "prompt": random_prompt(200, "cached"), "max_tokens": 2}
        with release.client(key) as client:
            usage = client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    askers = [*TRAFFIC, ("search-key", "second")]
    assert [cached(*each) for each in askers * 2] == [False] * 4 + [True] * 4


def test_no_stream_of_any_model_or_tenant_is_lost_in_an_upgrade(release, references):
    """The new routers also leave the workers' volume, for one that an init container fills."""
    copy = "cd /source && cp -L --parents */*.json */*.jinja /weights"
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    fetch = {"name": "fetch", "image": IMAGE, "command": ["sh", "-c", copy]}
    fetch["securityContext"] = confined
    fetch["volumeMounts"] = [{"name": n, "mountPath": f"/{n}"} for n in ("source", "weights")]
    router = {
        "weights": {"volume": {"emptyDir": {}}, "offline": True},
        "initContainers": [fetch],
        "extraVolumes": [{"name": "source"} | release.volume(first="first", second="second")],
    }
    before = names(release, DEPLOYMENTS)
    with contextlib.ExitStack() as stack:
        streams = {
            model: stack.enter_context(load(release, (20, 100, 400), key, model))
            for key, model in TRAFFIC
        }
        release.upgrade({"router": router, "worker": {"podLabels": {"team": "platform"}}})
        release.settle()
    assert not before & names(release, DEPLOYMENTS)
    for model, own in streams.items():
        assert writers_of(own, references) == {model}
    records = {(line.get("tenant"), line.get("requested_model")) for line in release.logs("router")}
    assert {(key.removesuffix("-key"), model) for key, model in TRAFFIC} <= records


def test_a_change_of_the_keys_file_needs_no_restart(release):
    before = release.restarts("router")
    set_tenants(release, TENANTS | {"support": {"keys": ["new-key"], "tokens_per_minute": 100}})
    release.wait(lambda: all(listed(release, "new-key") for _ in range(8)), 180)
    assert not listed(release, "support-key")
    with release.client("new-key") as client:
        body = {"prompt": random_prompt(70), "max_tokens": 2}
        answers = [client.post("/v1/completions", json=body) for _ in range(8)]
    assert answers[0].status_code == 200
    assert answers[-1].status_code == 429 and "retry-after" in answers[-1].headers
    assert release.restarts("router") == before


def test_helm_test_tries_every_model(release):
    report = release.helm("test", "baton", "--logs").stdout
    print(report)
    assert report.count("checksums equal") == 3
    assert len(re.findall(r"^POD LOGS: baton-test-slo", report, re.M)) == 2


def test_the_planner_grows_only_the_model_that_is_short(release):
    planner = {"enabled": True, "intervalSeconds": 2, "windowSeconds": 10}
    release.upgrade(
        {"planner": planner, "decode": {"maxReplicas": 3}, "prefill": {"maxReplicas": 1}}
    )
    release.settle()
    with load(release, [200] * (SEATS + 2), "search-key", "second"):
        release.wait(lambda: release.replicas("decode-second") > 1, 180)
    assert release.replicas("decode") == 2
