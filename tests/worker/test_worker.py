"""One real worker, as routers and probes see it. The last test ends it."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from msgspec.structs import replace

from baton.protocol.connection import RefusedError, dial
from baton.protocol.messages import (
    VERSION,
    Failed,
    Generate,
    Hello,
    Job,
    Peer,
    Push,
    Pushed,
    Sampling,
    Update,
)
from baton.protocol.tokens import pack
from tests.support.faulty import start_faulty
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import baton, free_port, route, wait_until

TOKEN = "secret"
JOB = Job(
    request="r", attempt=0, tokens=pack([5, 6]), prompt_len=2, sampling=Sampling(max_tokens=4)
)


@pytest.fixture(scope="module")
def fleet(qwen_folder, tmp_path_factory):
    port, env = free_port(), {"BATON_FLEET_TOKEN": TOKEN}
    flags = ["--http-port", port, "--stall-timeout", 2]
    faults = tmp_path_factory.mktemp("faults")
    with (
        start_faulty("decode", qwen_folder, *flags, folder=faults, env=env) as worker,
        route(qwen_folder, [worker], env=env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probes,
    ):
        yield worker, server, probes


def notices_after(worker, command):
    async def ask():
        connection, _ = await dial(worker.address, Hello(VERSION, TOKEN, "test", "router"))
        connection.send(command)
        while not (notices := (await connection.receive(Update)).notices):
            pass
        connection.abort()
        return notices

    return asyncio.run(asyncio.wait_for(ask(), 20))


@pytest.mark.parametrize(
    ("hello", "reason"),
    [
        (Hello(VERSION, "", "test", "router"), "the fleet token is wrong"),
        (Hello(VERSION, "guess", "test", "worker"), "the fleet token is wrong"),
        (Hello(VERSION + 2, TOKEN, "test", "router"), "protocol version"),
    ],
)
def test_a_caller_needs_the_token_and_a_near_version(fleet, hello, reason):
    with pytest.raises(RefusedError, match=reason):
        asyncio.run(dial(fleet[0].address, hello))


def test_the_log_says_why_a_prefix_was_not_copied(fleet):
    pytest.importorskip("nixl")
    worker, server, _ = fleet
    prompt = random_prompt(200, seed="pushed")
    server.complete(prompt)
    push = Push(7, pack(prompt), "", Peer("gone", worker.address))
    assert notices_after(worker, push) == [Pushed(7, ok=False)]
    assert "not copied to gone: another worker has taken the peer's address" in worker.output
    assert notices_after(worker, replace(push, salt="other")) == [Pushed(7, ok=False)]
    assert "not copied to gone: the cache no longer has it" in worker.output


def test_a_caller_that_speaks_another_protocol_is_hung_up_on(fleet):
    worker, server, _ = fleet
    with socket.create_connection(("127.0.0.1", worker.port), timeout=5) as caller:
        caller.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert caller.recv(1) == b""
    assert server.complete([1000]).tokens


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (replace(JOB, tokens=b"", prompt_len=0), "empty or malformed"),
        (replace(JOB, tokens=JOB.tokens + b"\0"), "empty or malformed"),
        (replace(JOB, tokens=pack([5, 2048])), "outside the vocabulary"),
        (replace(JOB, tokens=pack([5, -1])), "outside the vocabulary"),
        (replace(JOB, sampling=Sampling(max_tokens=16383)), "over the limit"),
        (replace(JOB, sampling=Sampling(max_tokens=4, logit_bias={2048: 1.0})), "logit_bias"),
        (replace(JOB, sampling=Sampling(max_tokens=4, temperature=float("nan"))), "temperature"),
    ],
)
def test_a_bad_job_fails_alone(fleet, job, reason):
    (notice,) = notices_after(fleet[0], Generate(job))
    assert isinstance(notice, Failed) and notice.bad_request and reason in notice.reason


def test_a_saturated_engine_is_healthy_and_a_frozen_one_is_not(fleet, qwen_folder):
    worker, server, probes = fleet
    with ThreadPoolExecutor(1) as pool:
        # Without a pause for longer than --stall-timeout.
        with worker.faults.on("slow_steps"):
            reply = pool.submit(server.complete, random_prompt(10), 50)
            wait_until(lambda: probes.get("/health").raise_for_status() and reply.done())
        with worker.faults.on("hold_steps"):
            reply = pool.submit(server.complete, random_prompt(11))
            wait_until(lambda: probes.get("/health").status_code == 503)
            assert probes.get("/ready").text == "stalled"
            assert "baton_engine_stalled 1.0" in probes.get("/metrics").text
        reply = reply.result()
    assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)
    assert [probes.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    server.assert_clean()


def test_nan_logits_fail_the_request_openly_and_are_not_cached(fleet, qwen_folder):
    worker, server, _ = fleet
    prompt = random_prompt(6, seed="nan")
    first = server.complete(prompt, 1, cache_salt="elsewhere").tokens
    with worker.faults.on("nan_slots"):
        response = server.http.post("/v1/completions", json=server.body(prompt))
    assert response.status_code == 500 and "not finite" in response.text
    reply = server.complete([*prompt, *first, 1000])
    assert reply.cached_tokens == 0
    assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)
    server.assert_clean()


def test_a_port_in_use_or_a_bad_redis_url_gets_one_line(qwen_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag, value in ("--port", taken.getsockname()[1]), ("--redis", "localhost"):
            run = baton("decode", qwen_folder, flag, value)
            (line,) = run.stderr.splitlines()
            assert run.returncode == 1 and flag in line


def test_an_error_of_the_device_takes_the_worker_out(fleet):
    worker, server, _ = fleet
    with worker.faults.on("device_error"), server.abandoned(server.body([1000])):
        assert worker.wait() == 1
    assert "CUDA error" in worker.output
    wait_until(lambda: not server.ready())
