"""How many tokens one router streams for a second of its own CPU time.

    python benchmarks/router_throughput.py MODEL [--streams 128] [--tokens 1000]

A stand-in worker gives every stream one token each step, at a pace that the router can follow,
so that each token is its own event. Only MODEL's tokenizer is used.
"""

import argparse
import asyncio
import contextlib
import socket
import subprocess
import sys
import time

import aiohttp
import psutil
from placement import worker_info, worker_load

from baton.protocol.connection import Connection
from baton.protocol.messages import Command, Generate, Hello, Job, Output, Update, Welcome


async def act_as_worker(connection: Connection, step_s: float) -> None:
    jobs: dict[str, tuple[Job, list[int]]] = {}

    async def step() -> None:
        due = time.monotonic()
        while True:
            outputs = []
            for job, done in list(jobs.values()):
                position, done[0] = job.prompt_len + done[0], done[0] + 1
                output = Output(job.request, job.attempt, position, [1000 + position % 500])
                if done[0] == job.sampling.max_tokens:
                    output.finish = "length"
                    del jobs[job.request]
                outputs.append(output)
            connection.send(Update(load, outputs=outputs))
            due += step_s
            await asyncio.sleep(due - time.monotonic())

    load = worker_load()
    await connection.receive(Hello)
    connection.send(Welcome(worker_info(0)))
    stepping = asyncio.create_task(step())
    with contextlib.suppress(ConnectionError):
        while True:
            if isinstance(command := await connection.receive(Command), Generate):
                jobs[command.job.request] = (command.job, [0])
    stepping.cancel()


async def read_stream(http: aiohttp.ClientSession, tokens: int) -> int:
    body = {"prompt": [1000] * 100, "max_tokens": tokens, "stream": True, "ignore_eos": True}
    async with http.post("/v1/completions", json=body) as response:
        return (await response.read()).count(b'"choices"')


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--rate", type=int, default=20_000, help="tokens/s that the worker sends")
    args = parser.parse_args()
    server = await asyncio.start_server(
        lambda *ends: act_as_worker(Connection(*ends), args.streams / args.rate), "127.0.0.1", 0
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    worker = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    command = [
        "-m",
        "baton_launcher",
        "router",
        args.model,
        f"--port={port}",
        f"--workers={worker}",
    ]
    router = psutil.Popen([sys.executable, *command], stderr=subprocess.DEVNULL)
    connector = aiohttp.TCPConnector(limit=0)
    try:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector, raise_for_status=True
        ) as http:
            while router.poll() is None:
                with contextlib.suppress(aiohttp.ClientError):
                    await read_stream(http, 10)
                    break
                await asyncio.sleep(0.2)
            start, cpu_before = time.monotonic(), sum(router.cpu_times()[:2])
            reads = (read_stream(http, args.tokens) for _ in range(args.streams))
            events = sum(await asyncio.gather(*reads))
            seconds, cpu_s = time.monotonic() - start, sum(router.cpu_times()[:2]) - cpu_before
    finally:
        router.kill()
        await asyncio.to_thread(router.wait)
    tokens = args.streams * args.tokens
    print(f"{tokens / seconds:,.0f} tokens/s in {events / tokens:.2f} events a token")
    print(f"router at {cpu_s / seconds:.0%} of a core: {tokens / cpu_s:,.0f} tokens a CPU second")


if __name__ == "__main__":
    asyncio.run(main())
