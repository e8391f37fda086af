"""Installed outside the checkout, `baton serve` works. Only the dependencies are borrowed."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import ROOT, serve

pytest.importorskip("hatchling")


def run(*command, **options):
    return subprocess.check_output([str(part) for part in command], text=True, **options)


def wheel(folder):
    # By way of the source distribution, which must then hold all that a build needs.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, pytest.param(git_url, marks=pytest.mark.thorough)])
def test_an_installed_baton_serves(origin, qwen_folder, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin/python", home.glob("lib/*/site-packages")
    # A folder named in a .pth file has its own .pth files ignored, the checkout's among them.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, origin(tmp_path / "dist"))

    where = run(python, "-I", "-c", "import baton; print(baton.__file__)", cwd=tmp_path)
    assert Path(where).is_relative_to(packages)
    flags = ["--prefill", 1, "--local-prefill-tokens", 0]
    with serve(qwen_folder, *flags, command=[home / "bin/baton"], env={"PYTHONPATH": ""}) as server:
        reply = server.complete(random_prompt(70))
    assert reply.prefill_id
    assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)
