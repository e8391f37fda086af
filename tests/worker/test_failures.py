"""A worker whose NIXL or whose threads fail says why, and never hangs."""

import sys

import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import baton, serve, start_worker

pytest.importorskip("nixl")

NO_TRANSPORT = {"UCX_TLS": "rc", "UCX_NET_DEVICES": "lo"}
MODULE = "tests.worker.test_failures"


@pytest.mark.parametrize("degree", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_lone_worker_serves_when_nixl_cannot_start(llama_folder, degree):
    with serve(llama_folder, "--tensor-parallel-size", degree, env=NO_TRANSPORT) as server:
        reply = server.complete(random_prompt(20))
        assert "without handoffs, since NIXL's UCX backend does not start" in server.process.output
    assert_matches(llama_folder, reply.prompt, reply.tokens, reply.logprobs)


def test_a_prefill_worker_is_refused_before_it_loads_when_nixl_cannot_start(llama_folder):
    run = baton("prefill", llama_folder, env=NO_TRANSPORT, timeout=60)
    assert run.returncode == 1 and "Loading" not in run.stderr
    assert "UCX backend does not start" in run.stderr.splitlines()[-1]
    assert "UCX_TLS" in run.stderr.splitlines()[-1]


def test_a_threads_death_ends_the_worker_with_its_reason(llama_folder):
    with start_worker("decode", llama_folder, command=[sys.executable, "-m", MODULE]) as worker:
        assert worker.wait(120) == 1
        assert "because its thread doomed failed: ZeroDivisionError" in worker.output


if __name__ == "__main__":
    import threading

    from baton.worker.worker import Worker
    from baton_launcher.cli import main

    def run(worker, run=Worker.run):
        threading.Thread(target=lambda: 1 / 0, name="doomed").start()
        run(worker)

    Worker.run = run
    main()
