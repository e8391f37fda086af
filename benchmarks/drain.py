"""Drain a decode worker under live streams, and time what the clients see.

    baton serve MODEL --prefill 0 --decode 2 &
    python benchmarks/drain.py http://127.0.0.1:8000 [--streams 64]

The streams spread over the decode workers, and the one with the most is drained. It stays down.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from itertools import pairwise
from statistics import median

import aiohttp


async def stream(http: aiohttp.ClientSession, body: dict, arrivals: list[float]) -> str:
    """Notes when each event arrives. Returns the id of the worker that it began on."""
    async with http.post("/v1/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    sys.exit(f"a stream failed: {event}")
                arrivals.append(time.perf_counter())
        return response.headers["x-baton-decode"]


async def list_workers(http: aiohttp.ClientSession) -> dict[str, dict]:
    async with http.get("/admin/workers") as response:
        return {worker["id"]: worker for worker in await response.json()}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--reply-tokens", type=int, default=1500)
    args = parser.parse_args()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(args.url, connector=connector, raise_for_status=True) as http:
        body = {"max_tokens": args.reply_tokens, "stream": True, "ignore_eos": True}
        prompts = [
            random.choices(range(1000, 2000), k=args.prompt_tokens) for _ in range(args.streams)
        ]
        arrivals: list[list[float]] = [[] for _ in prompts]
        streams = asyncio.gather(
            *(stream(http, body | {"prompt": p}, a) for p, a in zip(prompts, arrivals, strict=True))
        )
        while min(map(len, arrivals)) < 50 and not streams.done():
            await asyncio.sleep(0.05)
        before = await list_workers(http)
        victim = max(before.values(), key=lambda worker: worker["running"])
        start = time.perf_counter()
        await http.post(f"/admin/workers/{victim['id']}/drain")
        while (await list_workers(http)).get(victim["id"], {}).get("running"):
            await asyncio.sleep(0.01)
        empty_s = time.perf_counter() - start
        homes = await streams
        after = await list_workers(http)

    moved = [times for times, home in zip(arrivals, homes, strict=True) if home == victim["id"]]
    longest = [max(b - a for a, b in pairwise(times) if b > start) for times in moved]
    usual = median(b - a for times in arrivals for a, b in pairwise(times))
    prefilled = sum(after[id]["prefilled_tokens"] - before[id]["prefilled_tokens"] for id in after)
    print(f"{victim['running']} streams were on the worker, which was empty after {empty_s:.2f} s")
    print(
        f"longest gap of a moved stream: {max(longest) * 1e3:.0f} ms (usual: {usual * 1e3:.1f} ms)"
    )
    print(f"tokens prefilled again: {prefilled}")


if __name__ == "__main__":
    asyncio.run(main())
