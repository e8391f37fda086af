"""Renders the Helm chart, and finds the programs that its tests need."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.servers import ROOT

CHART = ROOT / "deploy/helm/baton"
LEAST = ["--set", "model=someone/model", "--set", "image.repository=baton"]


def tool(name):
    program = shutil.which(name) or shutil.which(name, path=ROOT / ".tools/chart/bin")
    if program is None:
        advice = f"needs {name}: put it on PATH, or run `make chart-tools`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)
    return program


def template(values=None, *flags):
    command = [tool("helm"), "template", "baton", CHART, "--namespace", "serving"]
    command += [*map(str, flags), "--values", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render(values=None, *flags):
    """The manifests, by (kind, name)."""
    done = template(values, *LEAST, *flags)
    assert done.returncode == 0, done.stderr
    documents = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}
