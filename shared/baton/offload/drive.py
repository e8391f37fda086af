"""Reads and writes the disk tier on threads of its own, so that no step waits for a disk."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from baton.cache.disk import PATIENCE_S, DiskCache, Stored
from baton.cache.host import HostCache
from baton.engine.rates import Rate
from baton.offload.blocks import Blocks
from baton.offload.folder import Data, Folder
from baton.offload.threads import Serial

log = logging.getLogger(__name__)

SCAN_S = 2.0  # between looks at what other workers have written and deleted
TRIAL = (
    16  # of the reads that look too slow, one in so many is made, in case the disk has recovered
)
WARN_S = 60.0
CLOSE_S = 1.0


class FolderDrive:
    def __init__(
        self,
        folder: Folder,
        host: HostCache,
        ranks: list[Blocks],
        compute_s: Callable[[int], float],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`compute_s` times a prefill of so many tokens. `post` calls on the engine's thread."""
        self.cache = DiskCache(host, self)
        self.folder = folder
        self.rate = Rate()  # of reads, in bytes
        self.errors = 0
        self.scanned = threading.Event()  # all that was there at the start has been posted
        self._ranks = list(zip(ranks, host.shards, strict=True))
        self._block_bytes = host.block_bytes
        self._compute_s = compute_s
        self._post = post
        self._reader, self._writer = Serial("tier-read"), Serial("tier-write")
        self._known: set[str] = set()  # the writer's thread owns it
        self._passed_over = 0
        self._warned_at = -WARN_S
        self._closed = threading.Event()
        threading.Thread(target=self._keep_scanning, name="tier-scan", daemon=True).start()

    def pays(self, blocks: int, saving: int) -> bool:
        if self.rate.seconds(blocks * self._block_bytes) <= self._patience_s(saving):
            return True
        self._passed_over += 1
        return self._passed_over % TRIAL == 0

    def read(
        self, stored: Stored, saving: int, done: Callable[[bool], None], late: Callable[[], None]
    ) -> None:
        timer = threading.Timer(self._patience_s(saving), self._post, [late])
        timer.daemon = True
        timer.start()

        def read() -> None:
            start, ok = time.perf_counter(), True
            try:
                self.folder.read(stored.salt, stored.tokens, stored.first, *self._data(stored))
            except OSError as error:
                ok = False
                self._complain("read", error)
                name = self.folder.name(stored.salt, stored.tokens)
                self._post(partial(self.cache.lost, name))
                self._writer.submit(partial(self._known.discard, name))
            else:
                size = (len(stored.pages) + len(stored.slot)) * self._block_bytes
                self.rate.add(size, time.perf_counter() - start)
            timer.cancel()
            self._post(partial(done, ok))

        self._reader.submit(read)

    def write(self, stored: Stored, done: Callable[[], None]) -> None:
        def write() -> None:
            try:
                if self.folder.write(stored.salt, stored.tokens, *self._data(stored)):
                    name = self.folder.name(stored.salt, stored.tokens)
                    self._found(name, stored.salt, stored.tokens)
            except OSError as error:
                self._complain("write", error)
            self._post(done)

        self._writer.submit(write)

    def clear(self, done: Callable[[bool], None]) -> None:
        def clear() -> None:
            ok = True
            try:
                self.folder.clear()
            except OSError as error:
                ok = False
                self._complain("empty", error)
            self._scan()
            self._post(partial(done, ok))

        self._writer.submit(clear)

    def close(self) -> None:
        self._closed.set()
        for thread in self._reader, self._writer:
            thread.close(CLOSE_S)

    def _patience_s(self, saving: int) -> float:
        return PATIENCE_S + self._compute_s(saving)

    def _data(self, stored: Stored) -> tuple[list[Data], Data]:
        ranks = self._ranks
        pages = [
            [view for blocks, own in ranks for view in blocks.views([page], own.page_bytes)]
            for page in stored.pages
        ]
        slot = [view for blocks, own in ranks for view in blocks.views(stored.slot, own.slot_bytes)]
        return pages, slot

    def _keep_scanning(self) -> None:
        while not self._closed.is_set():
            ended = threading.Event()
            self._writer.submit(self._scan)
            self._writer.submit(ended.set)
            ended.wait()
            self.scanned.set()
            self._closed.wait(SCAN_S)

    def _scan(self) -> None:
        names = self.folder.names()
        for name in self._known - names:
            self._post(partial(self.cache.lost, name))
        self._known &= names
        for name in names - self._known:
            with suppress(OSError):
                description = self.folder.describe(name)
                self._found(name, description.salt, description.tokens)

    def _found(self, name: str, salt: str, tokens: bytes) -> None:
        if name not in self._known:
            self._known.add(name)
            self._post(partial(self.cache.found, name, salt, tokens))

    def _complain(self, verb: str, error: OSError) -> None:
        self.errors += 1
        if (now := time.monotonic()) - self._warned_at >= WARN_S:
            self._warned_at = now
            log.warning("Cannot %s the disk cache in %s: %s", verb, self.folder.root, error)
