"""Copies between one rank's pools and its blocks of host memory.

Each direction has a thread and a CUDA stream of its own. Neither waits for the steps' stream: a
save reads what a confirmed step wrote, and a load writes memory that no step in flight touches.
"""

import mmap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from baton.cache.tiers import Copy
from baton.engine.pools import Pools
from baton.errors import SetupError
from baton.offload.blocks import Blocks
from baton.offload.threads import Serial

PORTABLE = 1  # cudaHostRegisterPortable: pinned for every CUDA context
TOUCHING_THREADS = 8

Span = tuple[int, int, int]  # a start in the pool, a start in host memory, and a size


class RankCopier:
    def __init__(self, pools: Pools, blocks: int, block_bytes: int) -> None:
        self.blocks = Blocks.create(blocks, block_bytes)
        self._pools = pools
        self._host = torch.frombuffer(self.blocks.memory, dtype=torch.uint8)
        device = pools.pages.device
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            _pin(self._host, device)
        self._lanes = {
            loads: (Serial(name), torch.cuda.Stream(device) if self._on_gpu else None)
            for loads, name in ((True, "tier-load"), (False, "tier-save"))
        }

    def copy(self, copy: Copy, loads: bool, done: Callable[[float], None]) -> None:
        """`done` gets the seconds that it took, on another thread."""
        self._lanes[loads][0].submit(partial(self._copy, copy, loads, done))

    def close(self) -> None:
        for thread, _ in self._lanes.values():
            thread.close()
        if self._on_gpu:
            torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr())

    def _copy(self, copy: Copy, loads: bool, done: Callable[[float], None]) -> None:
        start, stream = time.perf_counter(), self._lanes[loads][1]
        with torch.inference_mode(), torch.cuda.stream(stream):
            for device, host in self._pieces(copy):
                target, source = (device, host) if loads else (host, device)
                target.copy_(source, non_blocking=True)
            if stream:  # this waiter sleeps, and leaves the core to the engine
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        done(time.perf_counter() - start)

    def _pieces(self, copy: Copy) -> Iterator[tuple[Tensor, Tensor]]:
        width, slot_bytes = self.blocks.block_bytes, self._pools.slots.shape[1]
        page_bytes = self._pools.pages.shape[1]
        pages = [(page * page_bytes, block * width, page_bytes) for page, block in copy.pages]
        slot = [
            (copy.slot * slot_bytes + at, block * width, min(slot_bytes - at, width))
            for at, block in zip(range(0, slot_bytes, width), copy.slot_blocks, strict=False)
        ]
        for pool, spans in ((self._pools.pages, pages), (self._pools.slots, slot)):
            flat = pool.flatten()
            for in_pool, in_host, size in _joined(spans):
                yield flat[in_pool : in_pool + size], self._host[in_host : in_host + size]


def _pin(host: Tensor, device: torch.device) -> None:
    """Not by `pin_memory`, which rounds the size up to a power of two."""
    with ThreadPoolExecutor(TOUCHING_THREADS) as pool:  # the driver would fault pages in one by one
        list(pool.map(torch.inference_mode()(Tensor.zero_), host[:: mmap.PAGESIZE].chunk(64)))
    with torch.cuda.device(device):
        error = torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.numel(), PORTABLE)
        if int(error):
            with suppress(RuntimeError):  # CUDA keeps the error, and the next kernel raises it
                torch.ones(1, device=device)
            raise SetupError(
                f"Cannot pin {host.numel() / 2**30:.1f} GiB of host memory (CUDA error "
                f"{int(error)}): lower --kv-offloading-size."
            )


def _joined(spans: list[Span]) -> list[Span]:
    """Neighbours on both sides become one."""
    joined = spans[:1]
    for span in spans[1:]:
        in_pool, in_host, size = joined[-1]
        if span[:2] == (in_pool + size, in_host + size):
            joined[-1] = in_pool, in_host, size + span[2]
        else:
            joined.append(span)
    return joined
