"""Has the release write the files in release/, so that the tests need no git history.

After a release, set RELEASE in checkout.py and run `python -m tests.compatibility.record`. Keep
the reports, profiles and scenarios of earlier releases for as long as their versions must open.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import baton as library
from tests.compatibility import surface, wire
from tests.compatibility.checkout import unpack
from tests.compatibility.surface import RECORDED
from tests.support.servers import baton, serve

SMALL = ["--num-prompts", 6, "--input-tokens", "20..60", "--output-tokens", 4]


def write(name, lines):
    (RECORDED / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def run(*arguments):
    done = baton(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr


def record(release):
    assert Path(library.__file__).is_relative_to(release)
    chart, model = release / "deploy/helm/baton", release / "tiny-qwen"
    write("flags", surface.flags())
    write("chart-values", surface.chart_values(chart))
    shutil.copy(chart / "values.yaml", RECORDED)
    write("wire-fields", wire.fields())
    write("wire-examples", wire.examples())
    model.mkdir()
    with surface.fleet(model) as client:
        for describe in surface.routes, surface.metrics, surface.fingerprint:
            write(describe.__name__, describe(client))

    dummy = ["--load-format", "dummy", "--max-model-len", 1024]
    with (
        serve(model, *dummy, "--served-model-name", model.name) as server,
        contextlib.chdir(RECORDED),
    ):
        pools = ["--kv-cache-tokens", 8192, "--state-slots", 16, "--max-num-seqs", 8]
        run("profile", model, *dummy, *pools)
        run("profile", model, *dummy, "--url", server.url)
        slo = ["--slo", "ttft_p99<60s,errors<1%"]
        run("loadtest", server.url, *SMALL, *slo, "--vocab", 2048, "--json", "measured.json")
        sweep = ["--decode", 1, "--sweep", "--scenario", "scenario.toml"]
        run("plan", "qwen3.5-4b-h100", *sweep, "--json", "simulated.json")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | unpack(Path(folder))
            subprocess.run([sys.executable, "-m", __spec__.name, folder], env=env, check=True)
