"""Renders the Helm chart, and finds the programs that its tests need."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.hub import COMMIT
from tests.support.servers import ROOT

CHART = ROOT / "deploy/helm/baton"
LEAST = ["--set", "model=someone/model", "--set", "image.repository=baton"]
CLAIM = {"persistentVolumeClaim": {"claimName": "weights"}}
EVERYTHING = {
    "revision": COMMIT,
    "maxModelLen": 2_000_000,
    "servedModelNames": ["a", "b"],
    "secrets": {"apiKeys": "keys", "hubToken": "hub"},
    "weights": {"volume": CLAIM, "download": True},
    "worker": {"requireRdma": True},
    "planner": {"enabled": True},
    "ingress": {"host": "llm.example.com", "tlsSecret": "tls"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboards": True, "labels": {"a": "b"}},
}


def tool(name):
    program = shutil.which(name) or shutil.which(name, path=ROOT / ".tools/chart/bin")
    if program is None:
        advice = f"needs {name}: put it on PATH, or run `make chart-tools`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)
    return program


def template(values=None, *flags, chart=CHART):
    command = [tool("helm"), "template", "baton", chart, "--namespace", "serving"]
    command += [*map(str, flags), "--values", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, *flags, chart=CHART):
    """The manifests, by (kind, name)."""
    done = template(values, *LEAST, *flags, chart=chart)
    assert done.returncode == 0, done.stderr
    documents = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def pod_templates(manifests):
    for (kind, name), manifest in manifests.items():
        if kind in ("Deployment", "Job", "Pod"):
            yield name, manifest if kind == "Pod" else manifest["spec"]["template"]


def pods(manifests):
    return [(name, template["spec"]) for name, template in pod_templates(manifests)]


def container(manifests, component):
    return dict(pods(manifests))[f"baton-{component}"]["containers"][0]


def environment(manifests, component):
    return {each["name"]: each for each in container(manifests, component)["env"]}
