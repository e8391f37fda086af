"""`baton doctor` against `baton serve`, whose fleet token nobody else knows."""

import re

import pytest

from tests.support.servers import baton, serve

pytest.importorskip("nixl")


def doctor(*flags):
    return baton("doctor", "--no-machine", "--tokens", 200, *flags)


def test_a_served_fleet_is_tested_through_its_router(llama_folder):
    flags = "--prefer-split", "--local-prefill-tokens", 0, "--api-key", "secret"
    with serve(llama_folder, *flags) as server:
        server.http.headers["Authorization"] = "Bearer secret"
        done = doctor("--url", server.url, "--api-key", "secret")
        assert done.returncode == 0, done.stdout + done.stderr
        assert re.search(r"200 tokens in .* handed off from prefill-\w+ to decode-", done.stdout)
        assert done.stdout.count(" is ready") == 2

        assert "give --api-key" in doctor("--url", server.url).stderr
        direct = doctor("--workers", server.workers()[0]["address"])
        assert direct.returncode == 1 and "give --url" in direct.stdout


@pytest.mark.thorough
def test_with_the_token_a_routers_workers_are_also_tested_directly(llama_folder):
    with serve(llama_folder, "--prefill", 1, "--fleet-token", "known") as server:
        done = doctor("--url", server.url, "--fleet-token", "known")
    assert done.returncode == 0 and "checksums equal" in done.stdout


def test_a_bandwidth_is_not_passed_untested():
    refused = doctor("--url", "http://127.0.0.1:1", "--min-gb-per-s", 1)
    assert refused.returncode == 1 and "needs the --fleet-token" in refused.stderr
