"""Labels, volumes, variables and placement: set once for every pod, or for one component."""

import shutil

import pytest

from tests.compatibility.surface import RECORDED
from tests.support.chart import (
    CHART,
    CLAIM,
    EVERYTHING,
    LEAST,
    container,
    environment,
    pod_templates,
    pods,
    render,
    template,
)

HOST = "kubernetes.io/hostname"
DIGEST = "sha256:" + "ab" * 32


def hooks(word):
    return {
        "podLabels": {word: "1", "last": word},
        "podAnnotations": {word: "1"},
        "env": {word: {"valueFrom": {"configMapKeyRef": {"name": word, "key": "k"}}}},
        "envFrom": [{"secretRef": {"name": word}}],
        "extraVolumes": [{"name": word, "configMap": {"name": word}}],
        "extraVolumeMounts": [{"name": word, "mountPath": f"/{word}"}],
        "initContainers": [{"name": word, "image": word}],
        "nodeSelector": {word: "1"},
        "tolerations": [{"key": word}],
        "affinity": {word: {"a": 1}},
        "priorityClassName": word,
        "topologySpreadConstraints": [{"topologyKey": word}],
    }


def hooked(pod, word):
    """Which of `hooks(word)` the pod has."""
    given, spec, metadata = hooks(word), pod["spec"], pod["metadata"]
    (only,) = spec["containers"]
    spread = [each["topologyKey"] for each in spec.get("topologySpreadConstraints", [])]
    found = {
        "podLabels": word in metadata["labels"],
        "podAnnotations": word in metadata.get("annotations", {}),
        "env": {"name": word} | given["env"][word] in only.get("env", []),
        "envFrom": given["envFrom"][0] in only.get("envFrom", []),
        "extraVolumes": given["extraVolumes"][0] in spec.get("volumes", []),
        "extraVolumeMounts": given["extraVolumeMounts"][0] in only.get("volumeMounts", []),
        "initContainers": given["initContainers"][0] in spec.get("initContainers", []),
        "nodeSelector": word in spec.get("nodeSelector", {}),
        "tolerations": given["tolerations"][0] in spec.get("tolerations", []),
        "affinity": word in spec.get("affinity", {}),
        "priorityClassName": spec.get("priorityClassName") == word,
        "topologySpreadConstraints": spread == [word],
    }
    return {name for name in given if found[name]}


def test_hooks_at_the_top_reach_every_pod():
    templates = dict(pod_templates(render(EVERYTHING | hooks("all"))))
    assert len(templates) == 8
    for name, pod in templates.items():
        assert hooked(pod, "all") == set(hooks("all")), name


def test_a_components_hooks_join_the_common_ones_and_reach_no_other_pod():
    owners = {"router", "prefill", "decode", "planner", "redis", "test"}
    values = EVERYTHING | hooks("all") | {owner: hooks(owner) for owner in owners}
    templates = dict(pod_templates(render(values, "--set", "planner.enabled=true")))
    del templates["baton-download"]
    for name, pod in templates.items():
        owner = name.split("-")[1]
        assert hooked(pod, owner) == set(hooks(owner))
        replaced = {"priorityClassName", "topologySpreadConstraints"}
        assert hooked(pod, "all") == set(hooks("all")) - replaced
        assert pod["metadata"]["labels"]["last"] == owner
        for other in owners - {owner}:
            beside = other == "router" and owner in ("planner", "test")
            assert hooked(pod, other) == ({"nodeSelector", "tolerations"} if beside else set())


def test_common_labels_and_annotations_are_on_every_object_and_change_no_selector():
    labels = {"team": "a", "app.kubernetes.io/component": "mine"}
    values = {"commonLabels": labels, "podLabels": labels, "commonAnnotations": {"owner": "b"}}
    manifests = render(EVERYTHING | values)
    for key, manifest in manifests.items():
        assert manifest["metadata"]["labels"]["team"] == "a", key
        assert manifest["metadata"]["annotations"]["owner"] == "b", key
    assert "helm.sh/hook" in manifests["Job", "baton-download"]["metadata"]["annotations"]
    for name, pod in pod_templates(manifests):
        assert f"baton-{pod['metadata']['labels']['app.kubernetes.io/component']}" == name


def test_a_variable_replaces_the_charts_and_follows_those_it_may_refer_to():
    secret = {"valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    node = {"valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    common = {"HF_HOME": "/hub", "A": "$(Z)", "Z": secret, "BYTES": 2**30, "ON": True}
    manifests = render({"worker": {"env": common}, "decode": {"env": {"Z": node}}})
    names = [each["name"] for each in container(manifests, "decode")["env"]]
    assert len(names) == len(set(names)) and names.index("Z") < names.index("A")
    variables = environment(manifests, "decode")
    assert variables["Z"] == {"name": "Z"} | node
    values = [variables[name]["value"] for name in ("HF_HOME", "BYTES", "ON")]
    assert values == ["/hub", "1073741824", "true"]


def test_routers_and_each_pool_spread_over_nodes_until_told_not_to():
    for name, pod in pod_templates(render(EVERYTHING)):
        preference = {"topologyKey": HOST, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
        preference["labelSelector"] = {"matchLabels": pod["metadata"]["labels"]}
        spreads = name in ("baton-router", "baton-prefill", "baton-decode")
        assert pod["spec"].get("topologySpreadConstraints") == ([preference] if spreads else None)
    mine = {"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}
    mine["labelSelector"] = {"matchLabels": {"a": "b"}}
    key = "topologySpreadConstraints"
    specs = dict(pods(render({"worker": {key: [mine]}, "prefill": {key: []}})))
    assert [specs[f"baton-{role}"].get(key) for role in ("prefill", "decode")] == [None, [mine]]


def test_a_digest_replaces_the_tag_and_a_name_every_objects_prefix():
    values = {"image": {"tag": "1", "digest": DIGEST}, "fullnameOverride": "llm"}
    manifests = render(EVERYTHING | values)
    images = {spec["containers"][0]["image"] for _, spec in pods(manifests)}
    assert images == {f"baton@{DIGEST}", "redis:7.4-alpine"}
    assert {name.partition("-")[0] for _, name in manifests} == {"llm"}
    for (kind, _), manifest in manifests.items():
        assert kind == "ConfigMap" or "baton-r" not in str(manifest)


def test_a_tag_of_digits_stays_as_written():
    assert container(render({"image": {"tag": 20261227}}), "router")["image"] == "baton:20261227"


def weights_mount(manifests, component):
    mounts = container(manifests, component)["volumeMounts"]
    return next(each for each in mounts if each["name"] == "weights")


def test_the_job_fills_the_folder_of_the_volume_that_pods_mount():
    manifests = render({"weights": {"volume": CLAIM, "download": True, "subPath": "llm/hub"}})
    for component in "router", "prefill", "decode", "download":
        mount = weights_mount(manifests, component)
        assert (mount["subPath"], mount["readOnly"]) == ("llm/hub", component != "download")


def test_on_one_gpu_node_routers_mount_no_claim_and_may_download_a_tokenizer():
    manifests = render({"secrets": {"hubToken": "hub"}}, "-f", CHART / "examples/gpu-node.yaml")
    claiming = {name for name, spec in pods(manifests) if "persistentVolumeClaim" in str(spec)}
    assert claiming == {"baton-prefill", "baton-decode", "baton-download"}
    assert not weights_mount(manifests, "router")["readOnly"]
    assert {"HF_TOKEN", "HF_HUB_OFFLINE"} & set(environment(manifests, "router")) == {"HF_TOKEN"}


def test_an_upgrade_that_reuses_the_releases_values_needs_no_new_default(tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "baton")
    shutil.copy(RECORDED / "values.yaml", chart)
    manifests = render(EVERYTHING, chart=chart)
    assert manifests.keys() == render(EVERYTHING).keys()
    assert dict(pods(manifests))["baton-decode"] == dict(pods(render(EVERYTHING)))["baton-decode"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"extraVolume": []}, "extraVolume"),
        ({"redis": {"podLabels": {"a": 1}}}, "/redis/podLabels/a"),
        ({"decode": {"extraVolumeMounts": [{"name": "a"}]}}, "mountPath"),
        ({"env": {"A": {"secretKeyRef": {}}}}, "valueFrom"),
        ({"image": {"digest": "abc"}}, "/image/digest"),
        ({"fullnameOverride": "My_LLM"}, "/fullnameOverride"),
        ({"weights": {"volume": CLAIM, "subPath": "../a"}}, "/weights/subPath"),
        ({"router": {"weights": {"offline": True}}}, "need router.weights.volume"),
        ({"router": {"weights": {"offline": True, "volume": {"emptyDir": {}}}}}, "no tokenizer"),
    ],
)
def test_a_hook_that_cannot_work_is_refused(values, complaint):
    done = template(values, *LEAST)
    assert done.returncode and complaint in done.stderr
