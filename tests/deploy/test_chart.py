import json
import subprocess

import pytest
import typer

from baton_launcher.cli import app
from baton_router.options import RouterOptions
from tests.support.chart import (
    CHART,
    CLAIM,
    EVERYTHING,
    LEAST,
    container,
    environment,
    pods,
    render,
    template,
    tool,
)
from tests.support.hub import COMMIT, hub
from tests.support.servers import baton

EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_passes_the_linter_and_renders(example):
    command = [tool("helm"), "lint", "--strict", CHART, *LEAST, "--values", example]
    done = subprocess.run([*command, "--kube-version=1.34.0"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    worker = container(render({}, "--values", example), "decode")
    assert ("nvidia.com/gpu" in worker["resources"].get("limits", {})) == (example.stem != "cpu")
    if example.stem in ("efa", "infiniband"):
        assert "--require-rdma" in worker["args"]
        assert ("--nixl-backend=LIBFABRIC" in worker["args"]) == (example.stem == "efa")
        assert worker["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_every_container_runs_a_command_line_that_baton_takes(everything):
    commands = typer.main.get_command(app).commands
    lines = [spec["containers"][0].get("args") for _, spec in pods(everything)]
    assert len(list(filter(None, lines))) == 7
    for name, *arguments in filter(None, lines):
        commands[name].make_context(name, arguments)


def test_values_carry_json_to_the_processes_that_need_it():
    yarn = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 10_000_000}}
    values = {
        "hfOverrides": yarn,
        "quantization": "int4",
        "kvCacheDtype": "fp8",
        "generationConfig": "vllm",
        "overrideGenerationConfig": {"temperature": 0.7, "max_new_tokens": 1_000_000},
        "defaultChatTemplateKwargs": {"enable_thinking": False, "note": 'a "b": c'},
    }
    manifests = render(values)

    def flags(component):
        return dict(each.partition("=")[::2] for each in container(manifests, component)["args"])

    for component in "router", "prefill", "decode":
        assert json.loads(flags(component)["--hf-overrides"]) == yarn
        assert (flags(component)["--quantization"], flags(component)["--kv-cache-dtype"]) == (
            "int4",
            "fp8",
        )
    router = flags("router")
    assert router["--generation-config"] == "vllm"
    assert router["--override-generation-config"] == '{"max_new_tokens":1000000,"temperature":0.7}'
    variables = json.loads(router["--default-chat-template-kwargs"])
    assert variables == values["defaultChatTemplateKwargs"]


@pytest.mark.parametrize("flag", ["--hf_overrides.a=1", "--rope-scaling={}", "-tp=2"])
def test_a_pool_cannot_change_the_fleets_settings_in_vllms_spelling(flag):
    assert template({"decode": {"args": [flag]}}, *LEAST).returncode != 0


def test_stored_responses_have_the_routers_defaults_until_values_change_them():
    def router_options(values):
        name, *arguments = container(render(values), "router")["args"]
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        sizes = int(given["stored_response_ttl"]), int(given["max_stored_bytes"])
        return given["store_responses"], *sizes

    default = RouterOptions()
    assert router_options({}) == (True, default.stored_response_ttl, default.max_stored_bytes)
    changed = {"store": False, "ttlSeconds": 2_592_000, "maxMebibytes": 4096}
    assert router_options({"responses": changed}) == (False, 2_592_000, 2**32)


def test_all_processes_get_the_same_model(everything):
    model = [
        "someone/model",
        "--load-format=auto",
        "--max-model-len=2000000",
        f"--revision={COMMIT}",
    ]
    for component in "router", "prefill", "decode", "download":
        assert container(everything, component)["args"][1:5] == model


def test_a_pool_overrides_what_workers_have_in_common():
    worker = {"surge": True, "env": {"A": "1", "B": "1"}}
    manifests = render(
        {"worker": worker, "prefill": {"surge": False, "gpu": False, "env": {"B": 2}}}
    )
    for role, surge, device, b in ("prefill", 0, "cpu", "2"), ("decode", 1, "cuda", "1"):
        strategy = manifests["Deployment", f"baton-{role}"]["spec"]["strategy"]["rollingUpdate"]
        assert strategy == {"maxSurge": surge, "maxUnavailable": 1 - surge}
        assert f"--device={device}" in container(manifests, role)["args"]
        assert [environment(manifests, role)[name]["value"] for name in "AB"] == ["1", b]


@pytest.mark.parametrize(
    ("values", "degrees", "gpus"),
    [
        ({}, (1, 1), (1, 1)),
        (
            {"worker": {"tensorParallelSize": 4}, "prefill": {"tensorParallelSize": 2}},
            (2, 4),
            (2, 4),
        ),
        ({"worker": {"tensorParallelSize": 2}, "decode": {"gpu": False}}, (2, 2), (2, None)),
    ],
)
def test_a_worker_asks_for_as_many_gpus_as_its_degree(values, degrees, gpus):
    manifests = render(values)
    for role, degree, count in zip(("prefill", "decode"), degrees, gpus, strict=True):
        worker = container(manifests, role)
        assert f"--tensor-parallel-size={degree}" in worker["args"]
        assert worker["resources"].get("limits", {}).get("nvidia.com/gpu") == count


def test_a_pool_has_its_own_rank_shares():
    common = {"tensorParallelSize": 3, "rankShares": [2.4, 1, 1]}
    manifests = render({"worker": common, "prefill": {"rankShares": []}})
    assert "--rank-shares=2.4,1,1" in container(manifests, "decode")["args"]
    assert "--rank-shares" not in str(container(manifests, "prefill")["args"])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "Set model"),
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"modle": "x"}, "modle"),
        ({"decode": {"replica": 3}}, "replica"),
        ({"decode": {"replicas": 0}}, "/decode/replicas"),
        ({"worker": {"replicas": 3}}, "/worker"),
        ({"worker": {"resources": {"request": {}}}}, "request"),
        ({"prefill": {"args": ["--dtype=float16"]}}, "/prefill/args"),
        ({"prefill": {"args": ["--quantization=fp8"]}}, "/prefill/args"),
        ({"quantization": "awq"}, "/quantization"),
        ({"decode": {"args": ["--revision", "main"]}}, "/decode/args"),
        ({"decode": {"rankShares": [2, 1]}}, "2 rankShares, but its tensorParallelSize is 1"),
        ({"worker": {"tensorParallelSize": 0}}, "/worker/tensorParallelSize"),
        ({"decode": {"args": ["--tensor-parallel-size=2"]}}, "Set decode.tensorParallelSize"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "tensorParallelSize is 1"),
        ({"slo": {"ttftSeconds": "500ms"}}, "/slo/ttftSeconds"),
        ({"slo": {"ttftSeconds": 500}}, "from 0.001 to 75"),
        ({"weights": {"offline": True}}, "set weights.volume"),
        ({"weights": {"download": True, "volume": {"emptyDir": {}}}}, "not an emptyDir"),
        ({"model": "/weights/a"}, "set weights.volume"),
        ({"model": "/weights/a", "revision": "b", "weights": {"volume": CLAIM}}, "is a folder"),
        ({"planner": {"enabled": True}, "decode": {"replicas": 9}}, "over decode.maxReplicas"),
        ({"redis": {"external": {"caSecret": "ca"}}}, "needs redis.external.urlSecret"),
        ({"ingress": {"tlsSecret": "tls"}}, "needs ingress.host"),
        ({"httpRoute": {"enabled": True}}, "needs httpRoute.parentRefs"),
    ],
)
def test_impossible_values_are_refused(values, complaint):
    done = template({"model": "someone/model", "image": {"repository": "baton"}} | values)
    assert done.returncode and complaint in done.stderr


def test_a_fraction_can_be_given_with_set():
    manifests = render({"planner": {"enabled": True}}, "--set", "slo.ttftSeconds=0.5")
    assert "--ttft=0.5" in container(manifests, "planner")["args"]
    assert "--slo=ttft_p99<0.5s,tpot_p99<0.05s" in container(manifests, "test-slo")["args"]


def test_every_pod_is_confined_and_only_the_planner_has_a_token(everything):
    for name, spec in pods(everything):
        (only,) = spec["containers"]
        assert spec["securityContext"]["runAsNonRoot"]
        assert only["securityContext"]["readOnlyRootFilesystem"]
        assert only["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert spec.get("automountServiceAccountToken", True) == (name == "baton-planner")
        mounted = {mount["name"] for mount in only.get("volumeMounts", [])}
        assert mounted == {volume["name"] for volume in spec.get("volumes", [])}
    (rule,) = everything["Role", "baton-planner"]["rules"]
    assert rule["resources"] == ["deployments/scale"]
    assert rule["resourceNames"] == ["baton-prefill", "baton-decode"]


def test_pods_get_longer_to_end_than_they_drain():
    manifests = render({"drainSeconds": 1000})
    for name, linger in ("router", 10), ("prefill", 0), ("decode", 0):
        assert "--drain-timeout=1000" in container(manifests, name)["args"]
        spec = dict(pods(manifests))[f"baton-{name}"]
        assert spec["terminationGracePeriodSeconds"] > 1000 + linger
        assert ("PodDisruptionBudget", f"baton-{name}") in manifests


def test_only_the_api_is_exposed(everything):
    (rule,) = everything["Ingress", "baton-api"]["spec"]["rules"]
    (route,) = everything["HTTPRoute", "baton-api"]["spec"]["rules"]
    public = ["/v1", "/tokenize", "/detokenize"]
    assert [path["path"] for path in rule["http"]["paths"]] == public
    assert [match["path"]["value"] for match in route["matches"]] == public
    (opening,) = everything["NetworkPolicy", "baton-decode"]["spec"]["ingress"]
    assert opening["ports"] == [{"port": 8000}]


def test_the_planner_and_not_helm_sizes_the_pools(everything):
    assert "replicas" not in everything["Deployment", "baton-decode"]["spec"]
    assert render()["Deployment", "baton-decode"]["spec"]["replicas"] == 2


def test_an_external_redis_and_a_secret_of_ones_own_replace_the_charts():
    external = {"urlSecret": "redis", "caSecret": "ca"}
    manifests = render({"redis": {"external": external}, "secrets": {"fleet": "mine"}})
    assert not [name for kind, name in manifests if kind == "Secret" or name == "baton-redis"]
    for component in "router", "decode", "test-transfer":
        variables = environment(manifests, component)
        assert variables["BATON_REDIS"]["value"] == "$(REDIS_URL)?ssl_ca_certs=/etc/redis/ca.crt"
        assert variables["BATON_FLEET_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "mine"


def test_what_the_job_downloads_is_enough_for_pods_that_are_offline(
    everything, qwen_folder, tmp_path
):
    assert "HF_TOKEN" in environment(everything, "download")
    assert "HF_TOKEN" not in environment(everything, "decode")
    assert environment(everything, "decode")["HF_HUB_OFFLINE"]["value"] == "1"
    arguments = container(render(EVERYTHING | {"maxModelLen": 0}), "download")["args"]
    with hub(qwen_folder, tmp_path) as served:
        assert baton(*arguments, env=served.env).returncode == 0
    offline = baton(*arguments, env=served.env | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout.strip().endswith(COMMIT), offline.stderr
    assert "model.safetensors" in served.downloaded
