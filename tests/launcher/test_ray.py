"""Baton on a Ray cluster of two nodes: `make test-ray`.

Ray listens on every interface and looks for cloud metadata. So the tests that start it run only
in a second pytest, inside network and PID namespaces of its own with nothing but loopback.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import psutil
import pytest

from baton.errors import SetupError
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import BATON, ROOT, Client, Process, baton, is_running, wait_until

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] if os.geteuid() else []
ISOLATED = os.getpid() == 1 and "RAY_TMPDIR" in os.environ
HEAD = "127.0.0.1:6379"
STREAMS = 300
LENGTH = 150
POOLS = {"kv_cache_tokens": 65536, "state_slots": 400, "max_num_seqs": 320}

# A small model would end the first streams before Serve's proxy has let the last ones in.
# So workers take two seconds for a decode step while the file ~/slow exists.
SITECUSTOMIZE = """
import os, sys, time

if "baton_launcher.child" in sys.orig_argv:
    from baton.engine.runner import Runner

    def forward(runner, step, forward=Runner.forward):
        if step.decodes and os.path.exists(os.path.expanduser("~/slow")):
            time.sleep(2)
        return forward(runner, step)

    Runner.forward = forward
"""

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra: make test-ray")
inside = pytest.mark.skipif(not ISOLATED, reason="runs inside test_on_an_isolated_cluster")


@needs_ray
@pytest.mark.skipif(ISOLATED, reason="this is the inside")
@pytest.mark.timeout(1800)
def test_on_an_isolated_cluster():
    start = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*UNSHARE, *start, "true"]).returncode:
        pytest.skip("needs unshare and ip, and leave to make namespaces")
    # Not tmp_path: Ray's sockets are under it, and a socket's path must be short.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "sitecustomize.py").write_text(SITECUSTOMIZE)
        env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": home,
            "PYTHONPATH": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        tests = [sys.executable, "-m", "pytest", __file__, "-k", "inside", "-v", "--timeout=900"]
        done = subprocess.run([*UNSHARE, *start, *tests], env=env, cwd=ROOT)
    assert done.returncode == 0


@pytest.fixture(scope="module")
def cluster():
    """Neither node has cores enough for all the replicas."""
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)
    from ray.cluster_utils import Cluster

    # Children would inherit an ignored SIGINT, as that of a job in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    node = {"num_cpus": 2, "object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"gcs_server_port": 6379})
    cluster.add_node(**node)
    yield
    cluster.shutdown()


@contextlib.contextmanager
def serving(command, workers, headers=None):
    with Process(command) as process:
        client = Client("http://127.0.0.1:8000", headers)
        process.wait_for(lambda: client.ready(workers), 600)
        try:
            yield client
        finally:
            pids = [worker["pid"] for worker in client.workers()]
            process.signal(signal.SIGINT)
            assert process.wait(120) == 0
    wait_until(lambda: not any(map(is_running, pids)), 90)


async def stream_all(client, prompts, length, meanwhile):
    """Calls `meanwhile` at a moment when every stream has begun and none has ended."""
    replies = [[] for _ in prompts]

    async def stream(session, prompt, reply):
        body = client.body(prompt, length, stream=True, logprobs=None)
        async with session.post(f"{client.url}/v1/completions", json=body) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply += json.loads(line[6:])["choices"][0]["token_ids"]

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**unlimited) as session, asyncio.TaskGroup() as tasks:
        for prompt, reply in zip(prompts, replies, strict=True):
            tasks.create_task(stream(session, prompt, reply))
        while min(map(len, replies)) < 2:
            await asyncio.sleep(0.05)
        assert max(map(len, replies)) < length
        await asyncio.to_thread(meanwhile)
    return replies


@inside
def test_inside_300_streams_outlive_a_decode_actor(cluster, qwen_folder):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in POOLS.items()]
    flags += ["--prefill=1", "--decode=2", "--local-prefill-tokens=0"]
    with serving([*BATON, "serve", qwen_folder, "--ray", HEAD, *flags], 3) as client:
        actors = {w["id"]: psutil.Process(w["pid"]).parent() for w in client.workers()}
        assert len({actor.ppid() for actor in actors.values()}) == 2, "one raylet has them all"

        def kill_an_actor():
            victim = max(client.workers("decode"), key=lambda worker: worker["running"])
            assert victim["running"] >= STREAMS // 3
            assert client.total("received_bytes") > 0
            actors[victim["id"]].kill()
            slow.unlink()

        slow = Path.home() / "slow"
        slow.touch()
        prompts = [random_prompt(20, number % 5) for number in range(STREAMS)]
        replies = asyncio.run(stream_all(client, prompts, LENGTH, kill_an_actor))
        assert {len(reply) for reply in replies} == {LENGTH}
        for prompt, reply in {(tuple(p), tuple(r)) for p, r in zip(prompts, replies, strict=True)}:
            assert_matches(qwen_folder, prompt, reply)

        wait_until(lambda: len(client.workers("decode")) == 2, 300)
        assert len({worker["id"] for worker in client.workers()} - actors.keys()) == 1
        client.assert_clean(60)


@inside
def test_inside_serve_run_imports_the_application(cluster, qwen_folder):
    arguments = [f"model={qwen_folder}", "api_key=a b", "kv_cache_tokens=4096", "state_slots=8"]
    command = ["serve", "run", "--address", HEAD, "baton_launcher.ray_app:build", *arguments]
    with serving(command, 1, {"Authorization": "Bearer b"}) as client:
        reply = client.complete(random_prompt(40))
        assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)
        assert Client(client.url).http.get("/v1/models").status_code == 401


@inside
def test_inside_a_worker_that_cannot_start_is_reported(cluster, qwen_folder):
    done = baton("serve", qwen_folder, "--ray", "--require-rdma", "--max-restarts=0", timeout=600)
    assert done.returncode == 1
    assert "\nbaton: --require-rdma is set, but" in done.stderr, done.stderr


@inside
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [({"model": "/m", "decoders": 2}, "no argument decoders"), ({}, "missing .* `model`")],
)
def test_inside_bad_arguments_are_named(arguments, complaint):
    from baton_launcher.ray_app import build

    with pytest.raises(SetupError, match=complaint):
        build(arguments)


def test_the_flags_of_ray_need_ray(qwen_folder):
    done = baton("serve", qwen_folder, "--routers", 2)
    assert (done.returncode, "need --ray" in done.stderr) == (1, True)
