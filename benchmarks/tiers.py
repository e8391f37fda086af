"""Times the prefix cache's tiers on one GPU, as docs/tiers.md describes.

    python benchmarks/tiers.py [--shape qwen3.5-4b] [--disk FOLDER]

Three servers share the GPU, and one works at a time: without tiers, with host memory, and with a
disk. They take 32 GiB of host memory, and 16 GiB of the disk.
"""

import argparse
import asyncio
import contextlib
import math
import os
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from statistics import median

import aiohttp
import torch
from serving import serving, stream, tokens
from shapes import SHAPES, write_shape

from baton.protocol.connection import dial
from baton.protocol.messages import VERSION, Hello, WorkerInfo

PREFIX = 30_000
POOL = 110_000  # tokens: four of the sixteen agents
AGENTS, HISTORY, TURNS, TURN, REPLY = 16, 24_000, 5, 600, 256
HOST_GIB, SMALL_HOST_GIB, DISK_GIB = 28, 4, 16
STREAMS, STREAM_TOKENS, CHURN_S = 32, 800, 0.1
TOKEN = secrets.token_hex()

Http = aiohttp.ClientSession


async def worker(http: Http) -> dict:
    async with http.get("/admin/workers", raise_for_status=True) as response:
        return (await response.json())[0]


async def reset(http: Http) -> None:
    async with http.post("/reset_prefix_cache", raise_for_status=True):
        pass


async def first_token_ms(http: Http, prompt: list[int]) -> float:
    times = await stream(http, prompt, 1)
    return (times[1] - times[0]) * 1e3


async def loaded_ms(http: Http, prefixes: list[list[int]], tier: str) -> str:
    """Of the requests whose whole prefix came from the tier."""
    found = []
    for prefix in prefixes:
        before = (await worker(http))["tiers"][tier]["loaded_tokens"]
        took = await first_token_ms(http, prefix + tokens(8))
        if (await worker(http))["tiers"][tier]["loaded_tokens"] - before > 0.99 * PREFIX:
            found.append(took)
    rate = (await worker(http))["tiers"][tier]["bytes_per_s"] / 1e9
    middle = median(found) if found else math.nan
    return f"{middle:.1f} ms ({len(found)} of {len(prefixes)} came whole, at {rate:.1f} GB/s)"


def bare_copy_ms(size: int) -> float:
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    device, seconds = host.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        device.copy_(host)
        seconds.append(time.perf_counter() - start)
    return median(seconds) * 1e3


async def from_host(http: Http) -> None:
    """More prefixes in turn than the GPU holds."""
    prefixes = [tokens(PREFIX) for _ in range(8)]
    computed = median([await first_token_ms(http, each) for each in prefixes])
    hit = median([await first_token_ms(http, prefixes[-1] + tokens(8)) for _ in range(5)])
    print(f"first token after {PREFIX}: {computed:.0f} ms computed, {hit:.1f} ms from the GPU")
    print(f"from host memory: {await loaded_ms(http, prefixes, 'host')}")
    state = await worker(http)
    info = await describe(state["address"])
    size = -(-PREFIX // info.page_tokens) * info.page_bytes + info.slot_bytes
    print(f"a bare copy of its {size / 1e6:.0f} MB: {bare_copy_ms(size):.1f} ms")


async def describe(address: str) -> WorkerInfo:
    connection, info = await dial(address, Hello(VERSION, TOKEN, "benchmark", "worker"))
    await connection.close()
    return info


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def from_disk(http: Http, folder: Path) -> None:
    prefixes, paths = [tokens(PREFIX) for _ in range(6)], []
    for prefix in prefixes:
        await stream(http, prefix, 1)
        while len(paths) != len(paths := list(folder.glob("*/*/*"))):  # until the writes end
            await asyncio.sleep(0.3)
    drop_from_page_cache(paths)
    sample, start = paths[:500], time.perf_counter()
    rate = sum(len(path.read_bytes()) for path in sample) / (time.perf_counter() - start)
    drop_from_page_cache(sample)
    print(f"from disk: {await loaded_ms(http, prefixes[:3], 'disk')}")
    print(f"the disk reads those files at {rate / 1e9:.2f} GB/s on one thread")


async def streams_beside(http: Http, prefixes: int) -> float:
    """Their tokens a second, while short turns come for one of so many long prefixes."""
    await reset(http)
    known = [tokens(PREFIX) for _ in range(prefixes)]
    for prefix in known:
        await stream(http, prefix, 1)
    running = asyncio.gather(*(stream(http, 128, STREAM_TOKENS) for _ in range(STREAMS)))
    turns = cycle(known)
    while not running.done():
        await asyncio.gather(stream(http, next(turns) + tokens(64), 1), asyncio.sleep(CHURN_S))
    return sum((STREAM_TOKENS - 1) / (times[-1] - times[1]) for times in await running)


async def agents(http: Http, name: str) -> None:
    """As `agents` in serving.py."""

    async def agent(history: list[int]) -> None:
        for _ in range(TURNS):
            history[-4:] = tokens(TURN)
            await stream(http, history, REPLY)

    await reset(http)
    histories = [tokens(HISTORY) for _ in range(AGENTS)]
    await asyncio.gather(*(stream(http, history, 8) for history in histories))
    before, start = (await worker(http))["prefilled_tokens"], time.perf_counter()
    await asyncio.gather(*map(agent, histories))
    rate = AGENTS * TURNS * REPLY / (time.perf_counter() - start)
    computed = ((await worker(http))["prefilled_tokens"] - before) / (AGENTS * TURNS * TURN)
    print(f"agents, {name}: {rate:.0f} tokens/s, {computed:.2f} times the ideal computed")


async def run(urls: list[str], folder: Path) -> None:
    async with contextlib.AsyncExitStack() as stack:
        plain, host, disk = [
            await stack.enter_async_context(
                Http(url, connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
            )
            for url in urls
        ]
        await from_host(host)
        calm, churning = await streams_beside(plain, 1), await streams_beside(host, 6)
        print(
            f"{STREAMS} streams: {calm:.0f} tokens/s beside hits on the GPU, {churning:.0f} beside "
            f"loads and saves, which is {1 - churning / calm:.1%} less"
        )
        await agents(host, "with host memory")
        await from_disk(disk, folder)
        await agents(plain, "without")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-4b")
    parser.add_argument("--disk", help="A folder on the disk to time. Default: the temporary one.")
    arguments = parser.parse_args()
    os.environ["BATON_FLEET_TOKEN"] = TOKEN
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.disk)))
        common = f"--prefill 0 --kv-cache-tokens {POOL} --state-slots 64 --max-num-seqs 48"
        common += " --language-model-only"
        on_disk = f"--kv-offloading-size {SMALL_HOST_GIB} --disk-cache-size {DISK_GIB}"
        fleets = [
            ["--kv-offloading-size", "0"],
            ["--kv-offloading-size", str(HOST_GIB)],
            [*on_disk.split(), "--disk-cache-dir", str(folder)],
        ]

        def start(nth: int) -> str:
            model = write_shape(arguments.shape, scratch / str(nth))
            return stack.enter_context(serving(model, [*common.split(), *fleets[nth]]))

        asyncio.run(run(list(pool.map(start, range(len(fleets)))), folder))


if __name__ == "__main__":
    main()
