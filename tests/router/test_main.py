"""A router's process in front of scripted workers."""

import asyncio
import json
import signal
import socket

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.protocol.messages import Cancel, Drain, Generate, Logprobs, Output, PoolCount
from baton.protocol.tokens import count
from tests.router.scripted import ScriptedWorker, until
from tests.support.servers import baton, route


def test_a_port_in_use_gets_one_line(qwen_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = baton("router", qwen_folder, "--port", port, "--workers", f"127.0.0.1:{port}")
    assert done.returncode != 0
    assert "--port" in done.stderr and "Traceback" not in done.stderr


async def stop_reading_and_catch_up(client, http, worker):
    """The events are large, so that the socket's buffers fill long before the reply ends."""
    scores = [Logprobs(-1.0, list(range(300, 320)), [-1 / 3] * 20)] * 100
    body = client.body([300], 16000, stream=True, logprobs=20, return_tokens_as_token_ids=True)
    request = http.build_request("POST", "/v1/completions", json=body)
    responding = asyncio.create_task(http.send(request, stream=True))
    job = (await worker.expect(Generate)).job
    for position in range(1, 16000, 100):
        worker.say(Output(job.request, job.attempt, position, [300] * 100, scores))
        if not await worker.hears_nothing(0.01):
            break
    command = await worker.expect(Cancel)
    reading = asyncio.create_task((await responding).aread())
    while isinstance(command, Cancel):
        command = await worker.expect(Cancel | Generate)
    position = count(command.job.tokens)
    worker.say(Output(job.request, command.job.attempt, position, [300], scores[:1], "stop"))
    events = [json.loads(line[6:]) for line in (await reading).splitlines() if b"choices" in line]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == position


@pytest.mark.anyio
async def test_a_router_serves_its_operator_sheds_and_stops(qwen_folder):
    worker = await ScriptedWorker("d").listen()
    worker.say(prefilled_tokens=7, pages=PoolCount(100, 60, 30, 1))
    flags = ["--workers", worker.info.address, "--max-queued-requests", 1, "--drain-timeout", 1]
    with route(qwen_folder, [], *flags, wait=False) as client:
        await asyncio.to_thread(client.process.wait_for, client.ready)
        small = httpx.AsyncHTTPTransport(
            socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)]
        )
        async with httpx.AsyncClient(base_url=client.url, transport=small, timeout=30) as http:
            (listed,) = (await http.get("/admin/workers")).json()
            assert (listed["id"], listed["role"], listed["prefilled_tokens"]) == ("d", "decode", 7)
            assert listed["pages"] == {"total": 100, "free": 60, "cached": 30, "quarantined": 1}

            families = list(text_string_to_metric_families((await http.get("/metrics")).text))
            assert all(family.name.startswith("baton_") for family in families)
            (pages,) = [family for family in families if family.name == "baton_fleet_pages"]
            used = {"role": "decode", "state": "used"}
            assert [sample.value for sample in pages.samples if sample.labels == used] == [9]

            process = psutil.Process(client.process.pid)
            process.cpu_percent()
            await asyncio.sleep(1)
            assert process.cpu_percent() < 20

            await stop_reading_and_catch_up(client, http, worker)

            body = client.body([300, 301], 50, stream=True, logprobs=None)
            streamed = asyncio.create_task(http.post("/v1/completions", json=body))
            job = (await worker.expect(Generate)).job
            shed = await http.post("/v1/completions", json=body)
            assert (shed.status_code, int(shed.headers["retry-after"]) > 0) == (429, True)
            worker.emit(job, 0, [302])

            assert (await http.post("/admin/workers/other/drain")).status_code == 404
            assert (await http.post("/admin/workers/d/drain")).json()["state"] == "draining"
            await worker.expect(Drain)
            assert (await http.get("/ready")).status_code == 503

            client.process.signal(signal.SIGTERM)
            assert "shutting down" in (await streamed).text
        await until(lambda: client.process.popen.poll() == 0)
    worker.die()
