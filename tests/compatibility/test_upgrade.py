"""A rolling upgrade from the release, and back: its routers and workers mixed with today's."""

import contextlib
import signal
import subprocess

import pytest

from tests.chaos.streams import Stream, begin, prompt_of
from tests.compatibility.checkout import RELEASE, unpack
from tests.support.reference import assert_matches
from tests.support.servers import route, start_redis, start_worker

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The environment that runs each."""
    try:
        return {"old": unpack(tmp_path_factory.mktemp("release")), "new": {}}
    except subprocess.CalledProcessError:
        pytest.skip(f"needs {RELEASE} in this clone's history")


def counted(client, name):
    lines = client.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize(
    ("family", "router", "leaving", "staying"),
    [
        ("qwen", "old", "old", "new"),
        ("qwen", "new", "new", "old"),
        ("bamba", "old", "new", "old"),
        ("bamba", "new", "old", "new"),
        ("llama", "new", "old", "new"),
    ],
)
def test_streams_cross_between_versions_by_handoff_and_by_drain(
    request, versions, family, router, leaving, staying
):
    folder = request.getfixturevalue(f"{family}_folder")
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(start_redis())

        def start(role, version):
            worker = start_worker(role, folder, "--redis", redis.url, env=versions[version])
            return stack.enter_context(worker)

        # Every transfer is between two versions: from the prefill worker, and back to its kind.
        start("prefill", staying)
        drained = start("decode", leaving)
        flags = ["--redis", redis.url, "--local-prefill-tokens", 0]
        client = stack.enter_context(route(folder, [], *flags, env=versions[router]))
        client.process.wait_for(lambda: client.ready(2))
        reply = client.complete(prompt_of(300, seed=0))
        assert reply.prefill_id and client.total("received_bytes", "decode")
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)

        successor = start("decode", staying)
        successor.wait_for_output("is ready")
        client.process.wait_for(lambda: client.ready(3))
        first, *others = (worker["fingerprint"] for worker in client.workers())
        assert others == [first, first]

        streams = begin([Stream(client, prompt_of(100, seed), 1000) for seed in range(1, 5)])
        (worker,) = [worker for worker in client.workers() if worker["pid"] == drained.pid]
        assert worker["id"] in {stream.headers["x-baton-decode"] for stream in streams}
        drained.signal(signal.SIGTERM)
        assert drained.wait() == 0
        for stream in streams:
            assert len(stream.result()) == 1000
            assert_matches(folder, stream.body["prompt"], stream.tokens)
        assert counted(client, 'baton_migrations_total{outcome="ok"}') >= 1
        assert counted(client, "baton_resumes_total") == 0
        client.assert_clean()
