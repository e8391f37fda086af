"""Starts Baton as a user would, in real processes on loopback, and talks to it over HTTP.

with serve(folder, "--prefill", 1) as server:
    reply = server.complete([1000, 1001], max_tokens=4)
    server.assert_clean()
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

ROOT = Path(__file__).parents[2]
BATON = [sys.executable, "-m", "baton_launcher"]  # forked: see forking.py
FRESH_BATON = [sys.executable, "-c", "import baton_launcher.__main__"]  # in a new interpreter
START_TIMEOUT_S = 240
# Without these a worker sizes its pools from the machine's free memory. Later flags override them.
SMALL_POOLS = ["--kv-cache-tokens", 32768, "--state-slots", 64]


# Below the ports that the kernel hands out, so that none is taken while its process starts.
_PORTS = itertools.cycle(random.Random().sample(range(10_000, 30_000), 20_000))


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


def wait_until(condition, timeout=30.0, what=None):
    """Returns the condition's first true value. `what` may be a function, called on failure."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        if waited > timeout:
            pytest.fail(f"timed out waiting for {what() if callable(what) else what or condition}")
        time.sleep(0.02 if waited < 2 else 0.1)  # a long wait leaves the cores to the servers
    return value


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def baton(*arguments, env=None, timeout=START_TIMEOUT_S):
    """Run a command that ends by itself."""
    command = [*BATON, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


class Process:
    """Leaving its `with` block kills it, and prints its output for pytest to show on a failure."""

    def __init__(self, command, env=None):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            cwd=ROOT,
        )
        self.pid = self.popen.pid

    @property
    def output(self):
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for(self, condition, timeout=START_TIMEOUT_S):
        """Like `wait_until`, but it fails at once if the process exits."""

        def check():
            exited = self.popen.poll() is not None
            value = condition()
            assert value or not exited, f"exited with {self.popen.returncode}:\n{self.output}"
            return value

        return wait_until(check, timeout, lambda: f"{self.popen.args}:\n{self.output}")

    def wait_for_output(self, pattern, timeout=START_TIMEOUT_S):
        return self.wait_for(lambda: re.search(pattern, self.output), timeout)

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"--- {' '.join(self.popen.args[1:])}\n{self.output[-8000:]}")
        self._log.close()


@dataclass
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str
    finish: str
    cached_tokens: int
    usage: dict
    decode_id: str
    prefill_id: str | None


class Client:
    """A router, as its clients see it."""

    def __init__(self, url, headers=None):
        self.url = url
        self.http = httpx.Client(
            base_url=url,
            headers=headers,
            timeout=120,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        self.process = None  # the launcher or the router, where this module started it

    def ready(self, workers=0):
        try:
            return self.http.get("/ready").status_code == 200 and len(self.workers()) >= workers
        except httpx.TransportError:
            return False

    def workers(self, role=None):
        listed = self.http.get("/admin/workers").raise_for_status().json()
        return [worker for worker in listed if role in (None, worker["role"])]

    def total(self, counter, role=None):
        return sum(worker[counter] for worker in self.workers(role))

    def body(self, prompt, max_tokens=8, **fields):
        """A greedy request for exactly `max_tokens` tokens, with their ids and logprobs."""
        return {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
        } | fields

    def complete(self, prompt, max_tokens=8, **fields):
        response = self.http.post("/v1/completions", json=self.body(prompt, max_tokens, **fields))
        assert response.status_code == 200, response.text
        answer = response.json()
        choice = answer["choices"][0]
        return Completion(
            prompt=prompt,
            tokens=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            text=choice["text"],
            finish=choice["finish_reason"],
            cached_tokens=answer["usage"]["prompt_tokens_details"]["cached_tokens"],
            usage=answer["usage"],
            decode_id=response.headers["x-baton-decode"],
            prefill_id=response.headers.get("x-baton-prefill"),
        )

    def complete_all(self, prompts, max_tokens=8, **fields):
        """All at once."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda p: self.complete(p, max_tokens, **fields), prompts))

    @contextlib.contextmanager
    def abandoned(self, body):
        """A completion whose client reads nothing, and hangs up at the end of the block."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        with contextlib.closing(connection):
            headers = {"Content-Type": "application/json", **self.http.headers}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            yield

    def is_clean(self):
        return all(
            worker["running"] == 0
            and pool["free"] + pool["cached"] == pool["total"]
            and pool["quarantined"] == 0
            for worker in self.workers()
            for pool in (worker["pages"], worker["slots"])
        )

    def assert_clean(self, timeout=20.0):
        """Nothing runs, and every page and slot of every worker is free or cached."""
        wait_until(self.is_clean, timeout, lambda: f"a clean fleet: {self.workers()}")


@contextlib.contextmanager
def serve(model, *flags, env=None, command=BATON):
    """`baton serve`, once it is ready. Its children die with it."""
    with Process([*command, "serve", model, "--port", 0, *SMALL_POOLS, *flags], env) as process:
        client = Client(process.wait_for_output(r"is serving .* at (http://\S+)")[1])
        client.process = process
        with client.http:
            yield client


def start_worker(role, model, *flags, port=None, env=None, command=BATON):
    """`baton prefill` or `baton decode`, not waited for. It has an `address` and a `port`."""
    port = port or free_port()
    process = Process([*command, role, model, "--port", port, *SMALL_POOLS, *flags], env)
    process.port, process.address = port, f"127.0.0.1:{port}"
    return process


@contextlib.contextmanager
def route(model, workers, *flags, env=None, wait=True):
    """`baton router` in front of processes from `start_worker`, once it has them all."""
    port = free_port()
    addresses = [part for worker in workers for part in ("--workers", worker.address)]
    with Process([*BATON, "router", model, "--port", port, *addresses, *flags], env) as process:
        client = Client(f"http://127.0.0.1:{port}")
        client.process = process

        def ready():
            for worker in workers:
                assert worker.popen.poll() is None, worker.output
            return client.ready(len(workers))

        with client.http:
            if wait:
                process.wait_for(ready)
            yield client


def start_redis(port=None):
    """An empty redis-server that keeps nothing, once it answers. It has a `url` and a `port`."""
    program = shutil.which("redis-server") or shutil.which(
        "redis-server", path=ROOT / ".tools/redis/bin"
    )
    if program is None:
        advice = "needs redis-server: put it on PATH, or run `make redis`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)
    port = port or free_port()
    process = Process([program, "--bind", "127.0.0.1", "--port", port, "--save", ""])
    process.port, process.url = port, f"redis://127.0.0.1:{port}"
    process.wait_for_output("Ready to accept connections")
    return process


@pytest.fixture
def redis_server():
    with start_redis() as process:
        yield process
