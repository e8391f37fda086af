"""Whether one request can stall the others: the largest of each kind, beside a quiet stream.

    python benchmarks/large_requests.py [--rows NAME ...] [--model MODEL] [FLAGS OF baton serve]

It starts Baton on loopback, split so that every link is used, with a tiny random Qwen3.5: what is
timed is then Baton's own work and not the model's. Each row sends the largest legal request of a
kind, or one just past a limit, while a stream runs and a small chat is sent again and again.
A row is missed if it gets another status than it should, if the stream's longest gap is over five
times its usual gap (on a CPU: and over 0.5 s), or if the chat fails or takes over 5 s.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import httpx
import psutil
from large_request_rows import CHAT, COMPLETE, CONTEXT, Row, rows, write_model

ALLOWED_RATIO = 5
ALLOWED_CPU_GAP_S = 0.5
ALLOWED_CHAT_S = 5.0
HANG_UP_S = 6.0  # a row that is running by then has shown what it does to the others
GIVE_UP_S = 40.0  # for its status
QUIET = {"prompt": "Hi", "max_tokens": CONTEXT - 2, "ignore_eos": True, "stream": True}
SMALL_CHAT = {"messages": [{"role": "user", "content": "small chat " * 190}], "max_tokens": 2}

_watching: Any = None  # in the watcher's process: an event that is set while it should watch


@contextlib.contextmanager
def baton(model: str, flags: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "baton_launcher", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", "0", "--prefill", "1", "--local-prefill-tokens", "0"]
    command += ["--max-model-len", str(CONTEXT), "--log-level", "error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            urls = (m[1] for line in launcher.stdout if (m := re.search(r"at (http\S+)", line)))
            url = next(urls, None) or sys.exit("The server did not start.")
            yield url, psutil.Process(launcher.pid)
        finally:
            launcher.terminate()


def _take_event(event: Any) -> None:
    global _watching
    _watching = event


def watch(url: str) -> list[float]:
    """The quiet stream's gaps. It has a process to itself, so that sending delays no reading."""
    times = []
    with httpx.stream("POST", url + COMPLETE, json=QUIET, timeout=120, trust_env=False) as stream:
        for _ in filter(None, stream.raise_for_status().iter_lines()):
            times.append(time.monotonic())
            if len(times) == 10:  # it has been handed off by now
                _watching.set()
            if len(times) > 11 and not _watching.is_set():
                return [after - before for before, after in pairwise(times[9:])]
    raise RuntimeError("the quiet stream ended early")


class Trial:
    """One row's requests, and what is seen beside them."""

    def __init__(self, http: aiohttp.ClientSession, fleet: psutil.Process) -> None:
        self._http = http
        self._processes = fleet.children(recursive=True)
        self._memory_before = self._memory()
        self.answers: list[tuple[int, float]] = []  # each status, with the time until it came
        self.chats: list[tuple[int, float]] = []
        self.refusals: dict[int, str] = {}  # the last with each status
        self.growth = 0

    async def run(self, row: Row) -> None:
        bodies = await asyncio.to_thread(row.encoded)
        beside = [asyncio.create_task(self._chat()), asyncio.create_task(self._weigh())]
        posts = [asyncio.create_task(self._post(row.path, body, self.answers)) for body in bodies]
        deadline = time.monotonic() + GIVE_UP_S
        await asyncio.wait(posts, timeout=HANG_UP_S)
        while len(self.answers) < len(posts) and time.monotonic() < deadline and not row.crowds:
            await asyncio.sleep(0.1)
        for post in posts:
            post.cancel()
        await asyncio.sleep(0.5)  # freeing a request is work too
        for task in beside:
            task.cancel()
        for result in await asyncio.gather(*posts, *beside, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    async def _post(self, path: str, body: bytes, into: list[tuple[int, float]]) -> None:
        start = time.monotonic()
        async with self._http.post(path, data=aiohttp.BytesPayload(body)) as response:
            into.append((response.status, time.monotonic() - start))
            if response.status != 200:
                self.refusals[response.status] = await response.text()
            async for _ in response.content.iter_any():
                pass

    async def _chat(self) -> None:
        while True:
            start = time.monotonic()
            try:
                await self._post(CHAT, json.dumps(SMALL_CHAT).encode(), self.chats)
            except asyncio.CancelledError:
                self.chats.append((200, time.monotonic() - start))  # it took at least this long
                raise
            await asyncio.sleep(0.3)

    async def _weigh(self) -> None:
        while True:
            self.growth = max(self.growth, self._memory() - self._memory_before)
            await asyncio.sleep(0.1)

    def _memory(self) -> int:
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


def report(row: Row, trial: Trial, gap_s: float, allowed_s: float) -> bool:
    statuses = Counter(status for status, _ in trial.answers)
    chat_s = max(seconds for _, seconds in trial.chats)
    misses = ["gap"] * (gap_s > allowed_s)
    if row.crowds:  # many clients fill the queue, and then the chat has to wait or is refused too
        misses += ["status"] * (not {row.status} <= statuses.keys() <= {200, row.status})
    else:
        misses += ["status"] * (statuses != {row.status: row.count})
        failed = any(status != 200 for status, _ in trial.chats)
        misses += ["chat"] * (failed or chat_s > ALLOWED_CHAT_S)
    waits = [seconds for status, seconds in trial.answers if status == row.status]
    told = ", ".join(f"{status}" + f" x{n}" * (n > 1) for status, n in sorted(statuses.items()))
    cells = [f"{row.name:<20}", f"{told:<20}", f"{median(waits or [GIVE_UP_S]):9.2f}"]
    cells += [f"{gap_s:11.3f}", f"{chat_s:12.2f}", f"{trial.growth >> 20:10}"]
    print(*cells, "MISSED: " * bool(misses) + ", ".join(misses), sep="  ", flush=True)
    for status in trial.refusals.keys() - {row.status}:
        print(f"    {status}: {trial.refusals[status][:300]}", flush=True)
    return not misses


async def measure(url: str, fleet: psutil.Process, chosen: list[Row], on_cpu: bool) -> bool:
    context, loop = multiprocessing.get_context("spawn"), asyncio.get_running_loop()
    watching = context.Event()
    watcher = ProcessPoolExecutor(1, context, _take_event, (watching,))

    async def gaps_during(work: Any) -> list[float]:
        gaps = loop.run_in_executor(watcher, watch, url)
        while not (watching.is_set() or gaps.done()):
            await asyncio.sleep(0.01)
        try:
            await work
        finally:
            watching.clear()
        return await gaps

    with watcher:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            await http.post(CHAT, json=SMALL_CHAT, raise_for_status=True)  # into the cache
            usual_s = median(await gaps_during(asyncio.sleep(2)))
            allowed_s = max(ALLOWED_RATIO * usual_s, ALLOWED_CPU_GAP_S * on_cpu)
            print(f"The stream's usual gap is {usual_s:.4f} s, and {allowed_s:.3f} s is allowed.")
            print(f"{'Row':<20}  {'Status':<20}  after (s)  Longest gap  Slowest chat  Grew (MiB)")
            met = []
            for row in chosen:
                trial = Trial(http, fleet)
                met.append(report(row, trial, max(await gaps_during(trial.run(row))), allowed_s))
    return all(met)


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rows", nargs="+", default=[""], help="beginnings of rows' names")
    parser.add_argument("--model", help="in place of the tiny one; the image rows need a tower")
    parser.add_argument("--device", default="cpu")
    args, flags = parser.parse_known_args()
    chosen = [row for row in rows() if row.name.startswith(tuple(args.rows))]
    if not chosen:
        parser.error(f"the rows are {', '.join(row.name for row in rows())}")
    _, most_sockets = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_sockets, 8192), most_sockets))
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:
            write_model(Path(folder))
            flags = ["--load-format=dummy", "--kv-cache-tokens=262144", "--state-slots=512", *flags]
        with baton(args.model or folder, ["--device", args.device, *flags]) as (url, fleet):
            return asyncio.run(measure(url, fleet, chosen, args.device == "cpu"))


if __name__ == "__main__":
    sys.exit(not main())
