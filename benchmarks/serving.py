"""Starts Baton on one GPU and times it through HTTP, as docs/performance.md describes.

    python benchmarks/serving.py [--shape qwen3.5-4b] [--only colocated,split,fp8]

With --url, it times a server that is already running instead: --only then names workloads.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean, median, quantiles

import aiohttp
from PIL import Image
from shapes import SHAPES, write_shape

Times = list[float]  # when a request was sent, and then when each of its chunks came


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


async def stream(
    http: aiohttp.ClientSession, prompt: int | list[int], reply: int, **fields: object
) -> Times:
    body = {
        "prompt": tokens(prompt) if isinstance(prompt, int) else prompt,
        "max_tokens": reply,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    times, last = [time.perf_counter()], b""
    async with http.post("/v1/completions", json=body | fields, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                last = line
    if json.loads(last[6:])["choices"][0]["finish_reason"] != "length":
        raise RuntimeError(f"a stream ended early: {last!r}")
    return times


def gaps(streams: list[Times]) -> list[float]:
    return [after - before for times in streams for before, after in pairwise(times[1:])]


async def closed(http: aiohttp.ClientSession) -> None:
    async def client() -> None:
        for _ in range(3):
            await stream(http, 1024, 512)

    for clients in (1, 8, 32, 128):
        await asyncio.gather(*(stream(http, 1024, 8) for _ in range(clients)))
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        rate = clients * 3 * 512 / (time.perf_counter() - start)
        print(f"closed, {clients} clients: {rate:.0f} tokens/s")


async def handoffs(http: aiohttp.ClientSession) -> int:
    """How many so far. The router leaves a prompt on an idle decode worker when that is sooner."""
    async with http.get("/metrics", raise_for_status=True) as response:
        found = re.search(r'placements_total{.*"handoff".*} (\S+)', await response.text())
    return int(float(found[1])) if found else 0


async def prefill(http: aiohttp.ClientSession) -> None:
    for size in (128, 1024, 8192, 30000):
        await stream(http, size, 2)
        before = await handoffs(http)
        runs = [await stream(http, size, 2) for _ in range(5)]
        first = median(times[1] - times[0] for times in runs) * 1e3
        second = median(times[-1] - times[1] for times in runs) * 1e3
        print(
            f"prefill, {size} tokens: first token in {first:.1f} ms, next in {second:.1f} ms, "
            f"{await handoffs(http) - before} of 5 handed off"
        )


async def mixed(http: aiohttp.ClientSession) -> None:
    running = asyncio.gather(*(stream(http, 128, 1200) for _ in range(32)))
    long = []
    for _ in range(40):
        await asyncio.sleep(0.5)
        if running.done():
            break
        long.append(asyncio.create_task(stream(http, 8192, 2)))
    gap = quantiles(gaps(await running), n=100)[-1] * 1e3
    first = median(times[1] - times[0] for times in await asyncio.gather(*long)) * 1e3
    print(f"mixed: p99 gap {gap:.1f} ms, long prompts' first token in {first:.0f} ms")


async def reuse(http: aiohttp.ClientSession) -> None:
    """Every prompt that counts has 200 new tokens, which is all that an ideal cache computes."""

    async def computed(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
        async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
            usage = (await response.json())["usage"]
        return len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]

    chats, branches = [], []
    for opening in range(1500, 2600, 217):
        await computed(history := tokens(opening))
        for _ in range(6):
            history[-4:] = tokens(200)
            chats.append(await computed(history))
    for system in map(tokens, (400, 1000, 1500, 2000, 3100)):
        counts = [await computed(system + tokens(200)) for _ in range(8)]
        branches += counts[2:]  # the second shows where they branch
    for name, counts in (("chat turns", chats), ("shared system prompt", branches)):
        print(f"reuse, {name}: {mean(counts) / 200:.2f} of the fewest tokens")


async def agents(http: aiohttp.ClientSession) -> None:
    """16 agents with 24,000 cached tokens each. A turn adds 600 and takes 256, five times."""

    async def agent(history: list[int]) -> None:
        for _ in range(5):
            history[-4:] = tokens(600)
            await stream(http, history, 256)

    histories = [tokens(24000) for _ in range(16)]
    await asyncio.gather(*(stream(http, history, 8) for history in histories))
    start = time.perf_counter()
    await asyncio.gather(*map(agent, histories))
    print(f"agents: {16 * 5 * 256 / (time.perf_counter() - start):.0f} tokens/s")


async def grammar(http: aiohttp.ClientSession) -> None:
    """32 free streams beside 8 others. Masks are slowest near the end of a bounded string."""

    def strings(**limits: int) -> dict:
        schema = {"type": "array", "items": {"type": "string", **limits}, "minItems": 400}
        shaped = {"type": "json_schema", "json_schema": {"name": "words", "schema": schema}}
        return {"response_format": shaped, "ignore_eos": False}

    kinds = {"free": {}, "JSON": strings(), "JSON with maxLength": strings(maxLength=40)}
    for name, fields in kinds.items():
        await stream(http, 128, 2, **fields)
        others = asyncio.gather(*(stream(http, 128, 300, **fields) for _ in range(8)))
        free = await asyncio.gather(*(stream(http, 128, 300) for _ in range(32)))
        await others
        pace = median((times[-1] - times[1]) / 299 for times in free) * 1e3
        print(f"grammar: {pace:.2f} ms a token beside 8 streams, {name}")


async def image(http: aiohttp.ClientSession) -> None:
    """A new 1024 by 1024 JPEG each time, with a short question."""
    seconds = []
    for _ in range(6):
        blotches = Image.frombytes("RGB", (128, 128), random.randbytes(3 * 128 * 128))
        blotches.resize((1024, 1024)).save(file := io.BytesIO(), "JPEG", quality=85)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What is in this image?"},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        start = time.perf_counter()
        async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            length = (await response.json())["usage"]["prompt_tokens"]
        seconds.append(time.perf_counter() - start)
    print(f"image, {length} tokens: first token in {median(seconds[1:]) * 1e3:.1f} ms")


async def long(http: aiohttp.ClientSession) -> None:
    for size in (32000, 64000, 128000):
        times = await stream(http, size, 2)
        print(f"long, {size} tokens: first token in {times[1] - times[0]:.2f} s")


async def drain(http: aiohttp.ClientSession) -> None:
    """Of two decode workers with 64 streams between them, drain the busier."""

    async def workers() -> list[dict]:
        async with http.get("/admin/workers", raise_for_status=True) as response:
            return await response.json()

    running = asyncio.gather(*(stream(http, 1024, 800) for _ in range(64)))
    await asyncio.sleep(3)
    before = await workers()
    leaver, start = max(before, key=lambda worker: worker["running"]), time.perf_counter()
    await http.post(f"/admin/workers/{leaver['id']}/drain", raise_for_status=True)
    while any(each["id"] == leaver["id"] and each["running"] for each in await workers()):
        await asyncio.sleep(0.01)
    emptied = time.perf_counter() - start
    streams = [[start, *(at for at in times if at > start - 0.2)] for times in await running]
    counts = {worker["id"]: worker["prefilled_tokens"] for worker in before}
    again = sum(each["prefilled_tokens"] - counts[each["id"]] for each in await workers())
    print(
        f"drain: {leaver['running']} streams, empty in {emptied:.2f} s, "
        f"longest gap {max(gaps(streams)) * 1e3:.0f} ms, {again} tokens computed again"
    )


WORKLOADS = {
    work.__name__: work
    for work in (closed, prefill, mixed, reuse, agents, grammar, image, long, drain)
}


def drafting(length: float) -> list[str]:
    """Three drafts from the MTP head, of which so many are accepted as give `length` tokens."""
    config = {"method": "mtp", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic"}
    config["synthetic_acceptance_length"] = length
    return ["--prefill", "0", "--speculative-config", json.dumps(config)]


FLEETS = {
    "colocated": (
        ["--prefill", "0"],
        ["closed", "prefill", "reuse", "agents", "grammar", "image", "long"],
    ),
    "split": (["--prefill", "1"], ["closed", "prefill", "mixed"]),
    "drain": (["--prefill", "0", "--decode", "2"], ["drain"]),
    "fp8": (["--prefill", "0", "--quantization", "fp8"], ["closed", "prefill", "agents"]),
    "fp8-pages": (
        ["--prefill", "0", "--quantization", "fp8", "--kv-cache-dtype", "fp8"],
        ["agents"],
    ),
    "int4": (["--prefill", "0", "--quantization", "int4"], ["closed", "prefill"]),
    "mtp": (drafting(3.0), ["closed", "prefill", "agents", "reuse"]),
    "fp8-mtp": ([*drafting(3.0), "--quantization", "fp8"], ["closed", "prefill", "agents"]),
    "mtp-rejected": (drafting(1.0), ["closed"]),
}


async def run(url: str, workloads: list[str]) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(url, connector=connector) as http:
        for name in workloads:
            await WORKLOADS[name](http)


@contextlib.contextmanager
def serving(folder: Path, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "baton_launcher", "serve", str(folder), "--port", "0"]
    log, start = folder / "serve.log", time.perf_counter()
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, "--load-format", "dummy", *flags], stdout=file, stderr=file
        )
    try:
        while not (ready := re.search(r"is serving .* at (http://\S+)", log.read_text())):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        print(f"\n{' '.join(flags)}: ready in {time.perf_counter() - start:.0f} s")
        yield ready[1]
    finally:
        server.terminate()
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-4b")
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--url")
    arguments = parser.parse_args()
    if arguments.url:
        asyncio.run(run(arguments.url, arguments.only or FLEETS["split"][1]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_shape(arguments.shape, Path(scratch))
        for flags, workloads in (FLEETS[name] for name in arguments.only or FLEETS):
            sees = "vision_config" in SHAPES[arguments.shape]
            with serving(folder, flags) as url:
                asyncio.run(run(url, [name for name in workloads if sees or name != "image"]))


if __name__ == "__main__":
    main()
