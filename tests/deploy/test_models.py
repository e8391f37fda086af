"""Several models in one release, with adapters, speculation, tenants and traces."""

import json
import subprocess

import pytest

from baton.loading.adapter import CONFIG, WEIGHTS
from baton_launcher import cli
from baton_launcher.arguments.rewrite import rewrite
from baton_launcher.flags import flags_of
from dashboards.generate import files
from tests.support.chart import (
    EVERYTHING,
    container,
    environment,
    pod_templates,
    pods,
    render,
    template,
    tool,
)
from tests.support.hub import COMMIT, MODEL, hub
from tests.support.servers import baton

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3}
SMALL = {
    "name": "small-0.6",
    "model": "someone/small",
    "maxModelLen": 1_000_000,
    "routerFlags": {"tool-call-parser": "hermes", "max-queued-requests": 7},
    "slo": {"ttftSeconds": 0.5},
    "worker": {"tensorParallelSize": 2},
    "decode": {"replicas": 3, "maxReplicas": 9},
}
LORA = {"modules": {"sql": "/adapters/sql", "hub": MODEL}, "maxRank": 32}
READY = 'role="decode",state="ready"'
POOLS = ["prefill", "decode", "prefill-small-0-6", "decode-small-0-6"]


@pytest.fixture(scope="module")
def two():
    return render(EVERYTHING | {"models": [SMALL]})


class Started(Exception):
    pass


@pytest.fixture
def start(monkeypatch):
    """What a component's command line would start, as `baton` reads it."""

    def stop(*arguments):
        raise Started(*arguments)

    def start(manifests, component):
        line = rewrite(container(manifests, component)["args"], flags_of(cli.app), {})
        with pytest.raises(Started) as raised:
            cli.app(line.arguments, standalone_mode=False)
        return raised.value.args

    monkeypatch.setattr(cli, "start_logging", lambda *_: None)
    for name in "RouterService", "WorkerService":
        monkeypatch.setattr(cli, name, stop)
    monkeypatch.setattr("baton_planner.main.run", stop)
    return start


def test_routers_get_each_model_with_its_own_settings_and_no_others(two, start):
    ((first, small),) = start(two, "router")
    assert (first.names, small.names) == (("a", "b"), ("small-0.6",))
    assert (first.model.max_model_len, small.model.max_model_len) == (2_000_000, 1_000_000)
    assert first.model.revision and not small.model.revision
    assert (small.api.tool_call_parser, small.router.max_queued_requests) == ("hermes", 7)
    assert first.router.max_queued_requests != 7


def test_workers_load_what_the_routers_expect_and_say_whose_they_are(two, start):
    ((first, small),) = start(two, "router")
    for pool, settings in zip(POOLS, [first, first, small, small], strict=True):
        role, model, engine, worker = start(two, pool)
        assert pool.startswith(role) and model == settings.model
        assert worker.served_model_name == settings.names[:1]
        assert worker.serve_old_routers == (settings is first)
        assert engine.tensor_parallel_size == (1 if settings is first else 2)


def test_adapters_and_speculation_reach_only_their_models_workers(start):
    def flags(pool):
        return [each for each in container(two, pool)["args"] if "lora" in each or "spec" in each]

    small = SMALL | {"speculativeConfig": DRAFTS, "lora": LORA}
    two = render({"models": [small], "speculation": False})
    assert flags("prefill") == flags("decode") == ["--no-speculation"]
    assert not start(two, "decode")[2].speculation
    assert flags(POOLS[2]) == flags(POOLS[3])
    *adapters, drafts = flags(POOLS[3])
    assert json.loads(drafts.removeprefix("--speculative-config=")) == DRAFTS
    assert adapters == [
        "--enable-lora",
        f"--lora-modules=hub={MODEL}",
        "--lora-modules=sql=/adapters/sql",
        "--max-lora-rank=32",
    ]


def test_each_model_has_its_own_quantization_and_speculation(start):
    plain = {"name": "plain", "model": "someone/plain", "speculation": False}
    small = SMALL | {"quantization": "int4", "speculativeConfig": DRAFTS}
    top = {"quantization": "fp8", "kvCacheDtype": "fp8", "speculativeConfig": {"method": "mtp"}}
    manifests = render(top | {"models": [small, plain]})
    wanted = {
        "": ("fp8", "fp8", "mtp", True),
        "-small-0-6": ("int4", "auto", "ngram", True),
        "-plain": (None, "auto", None, False),
    }
    (routed,) = start(manifests, "router")
    for (suffix, own), settings in zip(wanted.items(), routed, strict=True):
        for role in "prefill", "decode":
            _, model, engine, _ = start(manifests, role + suffix)
            method = (engine.speculative_config or {}).get("method")
            assert (model.quantization, model.kv_cache_dtype, method, engine.speculation) == own
            assert model == settings.model


def test_a_list_of_one_is_served_as_a_single_model_under_its_name(start):
    manifests = render({"models": [SMALL]}, "--set", "model=")
    ((only,),) = start(manifests, "router")
    assert (only.names, only.api.tool_call_parser) == (("small-0.6",), "hermes")
    assert ("Deployment", "baton-decode") not in manifests
    assert not start(manifests, POOLS[3])[3].served_model_name


def test_the_planner_sizes_each_models_pools_and_may_touch_only_those(two, start):
    ((first, small),) = start(two, "planner")
    assert (first.name, small.name) == ("a", "small-0.6")
    assert (first.policy.ttft, first.policy.min_decode, first.policy.max_decode) == (2, 2, 4)
    assert (small.policy.ttft, small.policy.min_decode, small.policy.max_decode) == (0.5, 3, 9)
    sized = [
        getattr(each.cluster, f"{role}_deployment")
        for each in (first, small)
        for role in ("prefill", "decode")
    ]
    (rule,) = two["Role", "baton-planner"]["rules"]
    assert sized == rule["resourceNames"] == [f"baton-{pool}" for pool in POOLS]


def test_each_pod_belongs_to_one_deployment_budget_and_policy_and_is_scraped(two):
    def selecting(kind, labels):
        key = "podSelector" if kind == "NetworkPolicy" else "selector"
        return {
            name
            for (its, name), each in two.items()
            if its == kind and each["spec"][key]["matchLabels"].items() <= labels.items()
        }

    templates = dict(pod_templates(two))
    (scraped,) = two["PodMonitor", "baton-metrics"]["spec"]["selector"]["matchExpressions"]
    assert scraped["values"] == ["router", *POOLS]
    for pool in POOLS:
        name, metadata = f"baton-{pool}", templates[f"baton-{pool}"]["metadata"]
        for kind in "Deployment", "PodDisruptionBudget":
            assert selecting(kind, metadata["labels"]) == {name}
        assert selecting("NetworkPolicy", metadata["labels"]) == {name, "baton-fleet"}
        assert metadata["annotations"] == {"baton/model": "small-0.6" if "small" in pool else "a"}


def test_helm_test_loads_each_model_against_its_own_target(two):
    assert "--model=a" in container(two, "test-slo")["args"]
    own = {"--model=small-0.6", "--slo=ttft_p99<0.5s,tpot_p99<0.05s"}
    assert own < set(container(two, "test-slo-small-0-6")["args"])


def test_the_job_downloads_every_model_and_adapter_that_is_on_the_hub(tmp_path):
    folder = {"name": "folder", "model": "/weights/folder"}
    manifests = render(EVERYTHING | {"models": [SMALL | {"lora": LORA}, folder]})
    containers = dict(pods(manifests))["baton-download"]["containers"]
    *models, adapter = [each["args"] for each in containers]
    assert [line[:2] for line in models] == [["download", MODEL], ["download", "someone/small"]]

    (published := tmp_path / "published").mkdir()
    for name in CONFIG, WEIGHTS, "optimizer.pt":
        (published / name).write_text(name)
    with hub(published, tmp_path / "cache") as served:
        done = baton(*adapter, env=served.env)
    assert done.stdout.strip().endswith(COMMIT), done.stderr
    assert sorted(served.downloaded) == [CONFIG, WEIGHTS]


def test_routers_get_the_keys_file_as_it_changes_and_the_traces_endpoint(start):
    endpoint = "grpc://collector:4317"
    manifests = render({"secrets": {"keysFile": "tenants"}, "otlpTracesEndpoint": endpoint})
    ((only,),) = start(manifests, "router")
    assert only.api.otlp_traces_endpoint == endpoint
    mount = container(manifests, "router")["volumeMounts"][-1]
    secret = dict(pods(manifests))["baton-router"]["volumes"][-1]["secret"]
    assert "subPath" not in mount and secret["secretName"] == "tenants"
    assert only.api.keys_file == f"{mount['mountPath']}/{secret['items'][0]['path']}"
    key = environment(manifests, "test-slo")["BATON_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert key == {"name": "tenants", "key": "test-key"}


ONE = {"name": "one", "model": "a/b"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"models": [{"model": "a/b"}]}, "name"),
        ({"models": [ONE | {"name": "a/b"}]}, "/models/0/name"),
        ({"models": [ONE | {"replicas": 2}]}, "replicas"),
        ({"models": [ONE | {"decode": {"args": ["--dtype=float16"]}}]}, "/models/0/decode/args"),
        ({"models": [ONE | {"slo": {"ttftSeconds": 100}}]}, "from 0.001 to 75"),
        ({"models": [ONE, ONE | {"servedModelNames": ["two"]}]}, "name baton-decode-one"),
        ({"models": [ONE], "servedModelNames": ["one"]}, "both have the name one"),
        ({"models": [ONE], "lora": {"modules": {"one": "/a"}}}, "both have the name one"),
        ({"models": [ONE], "model": "", "maxModelLen": 9}, "maxModelLen belongs to model"),
        ({"speculation": False, "speculativeConfig": DRAFTS}, "its speculation is false"),
        ({"otlpTracesEndpoint": "collector:4317"}, "/otlpTracesEndpoint"),
    ],
)
def test_models_that_cannot_be_served_are_refused(values, complaint):
    done = template({"model": "someone/model", "image": {"repository": "baton"}} | values)
    assert done.returncode and complaint in done.stderr


def test_dashboards_add_models_up_count_no_router_twice_and_filter(tmp_path):
    queries = {
        panel["title"]: panel["targets"][0]["expr"].replace("$fleet", "f")
        for text in files().values()
        for panel in json.loads(text)["panels"]
    }
    series = [
        {
            "series": f'baton_fleet_workers{{fleet="f",pod="{pod}",model="{model}",{READY}}}',
            "values": str(workers),
        }
        for pod in ("router-1", "router-2")
        for model, workers in (("a", 2), ("b", 3))
    ]
    checks = [
        {
            "expr": queries["Ready workers"].replace("$model", chosen),
            "exp_samples": [{"labels": "{}", "value": workers}],
        }
        for chosen, workers in ((".*", 5), ("b", 3))
    ]
    test = {"tests": [{"input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "test.json").write_text(json.dumps(test))
    command = [tool("promtool"), "test", "rules", tmp_path / "test.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
