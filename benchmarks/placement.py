"""Time one placement in a large fleet, and check that the index shrinks with the workers' caches.

    python benchmarks/placement.py [--workers 256] [--prompt-tokens 32000]

It exits non-zero if the median placement takes 1 ms or more, or if the index keeps what is evicted.
"""

import argparse
import random
import sys
import time
import tracemalloc
from collections import deque
from itertools import count
from statistics import median

from baton.protocol.messages import Load, PoolCount, WorkerInfo
from baton.protocol.tokens import TOKEN_BYTES, cut
from baton_router.fleet import Fleet
from baton_router.placement import Demand, Placer

CHECKPOINTS_PER_WORKER = 64
TAIL_TOKENS = 500
random.seed(0)
ids = count(1)


def tokens(length: int) -> bytes:
    return random.randbytes(length * TOKEN_BYTES)


def worker_info(number: int) -> WorkerInfo:
    """Qwen3.5-4B's sizes. Every fourth worker is a prefill worker."""
    return WorkerInfo(
        id=f"worker-{number}",
        role="prefill" if number % 4 == 3 else "decode",
        pid=number,
        address=f"worker-{number}:1",
        fingerprint={"revision": "a"},
        max_model_len=262_144,
        max_num_seqs=256,
        page_tokens=64,
        page_bytes=2 << 20,
        slot_bytes=49 << 20,
        prefix_caching=True,
        can_hand_off=True,
    )


def worker_load() -> Load:
    """A busy worker with about an H100's rates."""
    return Load(
        running=random.randrange(100),
        waiting=0,
        queued_tokens=random.randrange(8000),
        pages=PoolCount(16000, 4000, 8000, 0),
        slots=PoolCount(512, 200, 64, 0),
        prefilled_tokens=0,
        received_bytes=0,
        accepted_jobs=0,
        preemptions=0,
        prefill_tokens_per_s=random.uniform(60e3, 80e3),
        decode_step_s=random.uniform(0.004, 0.008),
        link_bytes_per_s=40e9,
    )


def build_fleet(workers: int) -> Fleet:
    fleet = Fleet()
    for number in range(workers):
        fleet.join(worker_info(number), worker_load())
    return fleet


def time_placements(workers: int, length: int) -> float:
    """Every worker holds some of the prompt, with checkpoints at 32 depths and many branches."""
    fleet, document = build_fleet(workers), tokens(length)
    depths = range(length // 33, length - length // 33, length // 33)
    for worker in fleet.workers:
        for _ in range(CHECKPOINTS_PER_WORKER // 2):
            base = next(ids)
            fleet.cached.add(worker, base, "", cut(document, 0, random.choice(depths)))
            fleet.cached.add(worker, next(ids), "", tokens(TAIL_TOKENS), base)
    placer, medians = Placer(fleet), []
    for label, shared in (("cached on every worker", length - 200), ("cached nowhere", 0)):
        seconds = []
        for _ in range(500):
            prompt, number = cut(document, 0, shared) + tokens(length - shared), next(ids)
            start = time.perf_counter()
            plan = placer.place(Demand(prompt, max_tokens=512))
            assert plan
            fleet.promised.add(plan.prefill.id, number, "", prompt)
            seconds.append(time.perf_counter() - start)
            fleet.promised.remove(plan.prefill.id, number - 16)
        medians.append(median(seconds))
        p99 = sorted(seconds)[len(seconds) * 99 // 100]
        print(f"{label}: median {median(seconds) * 1e3:.2f} ms, p99 {p99 * 1e3:.2f} ms")
    return max(medians)


def measure_memory(workers: int) -> bool:
    """Each worker keeps its newest checkpoints, while five times as many pass through."""
    fleet = build_fleet(workers)
    systems = [tokens(2000) for _ in range(16)]
    held: deque[tuple[str, int]] = deque()
    tracemalloc.start()
    sizes = []
    for _ in range(5):
        for worker in list(fleet.workers) * CHECKPOINTS_PER_WORKER:
            held.append((worker, next(ids)))
            fleet.cached.add(*held[-1], "", random.choice(systems) + tokens(TAIL_TOKENS))
            if len(held) > workers * CHECKPOINTS_PER_WORKER:
                fleet.cached.remove(*held.popleft())
        sizes.append(tracemalloc.get_traced_memory()[0])
    _, stored = fleet.cached.size()
    print(
        f"index of {len(held):,} checkpoints and {stored:,} distinct tokens, by turnover:", end=""
    )
    print(*(f" {size / 2**20:.1f} MiB" for size in sizes), sep=",")
    for view in list(fleet.workers.values()):
        fleet.leave(view)
    print("after every worker has left: {} nodes, {} tokens".format(*fleet.cached.size()))
    return sizes[-1] < 1.05 * sizes[1] and fleet.cached.size() == (0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=32_000)
    args = parser.parse_args()
    print(f"{args.workers} workers, a prompt of {args.prompt_tokens:,} tokens")
    fast = time_placements(args.workers, args.prompt_tokens) < 1e-3
    bounded = measure_memory(args.workers)
    sys.exit(0 if fast and bounded else 1)


if __name__ == "__main__":
    main()
