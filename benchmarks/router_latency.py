"""What the router adds before a first token, and how long one large prompt stalls other streams.

    python benchmarks/router_latency.py MODEL [--chat-template FILE]

A stand-in worker answers every request at once, and gives running streams a token every 5 ms.
Only MODEL's tokenizer is used, and its config must allow 131,072 tokens. It exits non-zero if a
stream waits 50 ms longer than it does with nothing else going on.
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import sys
import time
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp
from msgspec.structs import replace
from placement import worker_info, worker_load

from baton.protocol.connection import Connection
from baton.protocol.messages import Cancel, Command, Generate, Hello, Job, Output, Update, Welcome

STEP_S = 0.005
LARGE_TOKENS = 100_000
ALLOWED_STALL_MS = 50


async def act_as_worker(connection: Connection) -> None:
    running: dict[str, tuple[Job, int]] = {}

    def advance(job: Job, done: int) -> Output:
        output = Output(job.request, job.attempt, job.prompt_len + done, [1000])
        running[job.request] = job, done + 1
        if done + 1 == job.sampling.max_tokens:
            output.finish = "length"
            del running[job.request]
        return output

    async def step() -> None:
        while True:
            outputs = [advance(*each) for each in list(running.values())]
            connection.send(Update(load, outputs=outputs))
            await asyncio.sleep(STEP_S)

    load = worker_load()
    await connection.receive(Hello)
    connection.send(Welcome(replace(worker_info(0), max_model_len=2**20)))
    stepping = asyncio.create_task(step())
    with contextlib.suppress(ConnectionError):
        while True:
            match await connection.receive(Command):
                case Generate(job=job):
                    connection.send(Update(load, outputs=[advance(job, 0)]))
                case Cancel(request=request):
                    running.pop(request, None)
    stepping.cancel()


async def first_token_ms(http: aiohttp.ClientSession, path: str, body: bytes) -> float:
    start = time.perf_counter()
    async with http.post(path, data=body) as response:
        await response.content.readline()
        elapsed = time.perf_counter() - start
        await response.read()
    return elapsed * 1e3


def one_token(**fields: Any) -> bytes:
    return json.dumps(fields | {"max_tokens": 1, "stream": True}).encode()


async def longest_gap_ms(http: aiohttp.ClientSession, meanwhile: Any) -> tuple[float, Any]:
    stamps = []
    body = {"prompt": [1000], "max_tokens": LARGE_TOKENS, "stream": True}
    async with http.post("/v1/completions", json=body) as response:
        other = asyncio.create_task(meanwhile)
        while not other.done():
            await response.content.readuntil(b"\n\n")
            stamps.append(time.perf_counter())
    return max(later - earlier for earlier, later in pairwise(stamps)) * 1e3, await other


async def measure(http: aiohttp.ClientSession) -> bool:
    for length in 128, 30_000:
        bodies = [one_token(prompt=random.choices(range(1000, 2000), k=length)) for _ in range(30)]
        times = [await first_token_ms(http, "/v1/completions", body) for body in bodies]
        print(f"first token after {length:,} token ids: {median(times):.2f} ms")

    paragraph = " ".join(random.choices(str(__doc__).split(), k=300))
    async with http.post("/tokenize", json={"prompt": paragraph}) as response:
        count = LARGE_TOKENS // (await response.json())["count"] // 2 * 2 + 1
    turns = [{"role": ("user", "assistant")[n % 2], "content": paragraph} for n in range(count)]
    quiet = median([(await longest_gap_ms(http, asyncio.sleep(0.3)))[0] for _ in range(5)])
    print(f"longest gap in a stream, with nothing else: {quiet:.1f} ms")
    worst = 0.0
    for path, body in (
        ("/v1/completions", one_token(prompt=paragraph * count)),
        ("/v1/chat/completions", one_token(messages=turns)),
    ):
        runs = [await longest_gap_ms(http, first_token_ms(http, path, body)) for _ in range(5)]
        gap, took = map(median, zip(*runs, strict=True))
        print(f"during {LARGE_TOKENS:,} tokens of text on {path}: {gap:.1f} ms, of {took:.0f} ms")
        worst = max(worst, gap)
    return worst - quiet < ALLOWED_STALL_MS


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    args, router_flags = parser.parse_known_args()
    server = await asyncio.start_server(
        lambda *ends: act_as_worker(Connection(*ends)), "127.0.0.1", 0
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    worker = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    flags = [f"--port={port}", f"--workers={worker}", "--log-level=warning", *router_flags]
    router = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "baton_launcher", "router", args.model, *flags
    )
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
            while router.returncode is None:
                with contextlib.suppress(aiohttp.ClientError):
                    await http.get("/ready")
                    break
                await asyncio.sleep(0.2)
            return await measure(http)
    finally:
        with contextlib.suppress(ProcessLookupError):
            router.kill()
        await router.wait()


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
