"""The last release's own code, unpacked from git."""

import os
import subprocess
import tomllib
from pathlib import Path

from tests.support.servers import ROOT

RELEASE = "b67946c"


def unpack(folder):
    """Returns the environment in which `python -m` runs the release."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    return {"PYTHONPATH": os.pathsep.join(str(folder / Path(each).parent) for each in packages)}
