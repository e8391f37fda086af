"""Loads and drops a worker's LoRA adapters, on all its ranks, while its steps go on.

All of this runs on the engine's thread, but for the reading of files, which has one of its own.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from threading import Thread

from baton.engine.adapters import HeldAdapters
from baton.errors import SetupError
from baton.loading.adapter import find_adapter
from baton.protocol.adapters import (
    Adapter,
    AdapterReport,
    Change,
    KeepAdapters,
    ReadAdapter,
    Reading,
    merge,
)
from baton.worker.ranks.group import RankGroup
from baton.worker.ranks.messages import DropAdapter, HoldAdapter

log = logging.getLogger(__name__)

RETRY_S = 15.0  # after a failure, since the files may yet arrive

Post = Callable[[Callable[[], None]], None]
Done = Callable[[Adapter | str], None]  # is given what was loaded, or why nothing was


class AdapterKeeper:
    def __init__(
        self, held: HeldAdapters, group: RankGroup, post: Post, in_use: Callable[[], set[str]]
    ) -> None:
        """`in_use` gives the digests that the worker's own sequences need."""
        self.digests: set[str] = set()  # that every rank holds
        self._held = held
        self._group = group
        self._post = post
        self._in_use = in_use
        self._started = time.time()
        self._flagged: list[Adapter] = []
        self._changes: dict[str, Change] = {}
        self._wanted: dict[str, list[Adapter]] = {}  # by router, as are the next three
        self._trials: dict[str, Adapter] = {}  # read for a router that has not yet named it
        self._readings: dict[str, Reading] = {}
        self._reported: dict[str, AdapterReport] = {}
        self._failures: dict[str, tuple[str, float]] = {}  # by digest: why, and when to try again
        self._asked = deque[tuple[str, ReadAdapter]]()
        self._is_loading = False
        self._review_at = 0.0
        self._stale: set[str] = set()  # routers whose report may be out of date

    def load_flagged(self, modules: Iterable[tuple[str, str]]) -> None:
        """Before serving. Raises SetupError."""
        for name, path in modules:
            try:
                adapter, hold = self._read(Adapter(name, path, ""))
                for holding in self._group.call(hold):
                    holding.result()
            except SetupError as error:
                raise SetupError(_refusal(name, error)) from None
            self._flagged.append(adapter)
            self.digests.add(adapter.digest)
            log.info("Loaded the adapter %s from %s", name, path)

    def router_joined(self, router: str) -> None:
        self._wanted[router] = []
        self._stale.add(router)

    def router_left(self, router: str) -> None:
        for by_router in self._wanted, self._trials, self._readings, self._reported:
            by_router.pop(router, None)
        self._note_change()

    def obey(self, router: str, command: ReadAdapter | KeepAdapters) -> None:
        if isinstance(command, ReadAdapter):
            self._asked.append((router, command))
        elif router in self._wanted:
            merge(self._changes, command.changes)
            self._wanted[router] = command.wanted
            if self._trials.get(router) in command.wanted:
                del self._trials[router]
        self._note_change()

    def news_for(self, router: str) -> AdapterReport | None:
        if router not in self._stale:
            return None
        self._stale.remove(router)
        failures = {digest: why for digest, (why, _) in self._failures.items()}
        report = AdapterReport(
            *(self._started, self._flagged, list(self._changes.values())),
            *(sorted(self.digests), failures, self._readings.get(router)),
        )
        before, self._reported[router] = self._reported.get(router), report
        return None if report == before else report

    def advance(self) -> None:
        """One load at a time, and no drop meanwhile, which could overtake it on another rank."""
        if self._is_loading or (now := time.monotonic()) < self._review_at:
            return
        self._review_at = now + 1
        wanted = {each.digest: each for each in self._all_wanted()}
        for digest in self._held.packed.keys() - wanted.keys():
            if digest not in self._in_use():
                self._held.drop(digest)
                self._group.tell(DropAdapter(digest))
                self.digests.discard(digest)
                self._stale.update(self._wanted)
        self._failures = {key: self._failures[key] for key in self._failures.keys() & wanted.keys()}
        if self._asked:
            router, command = self._asked.popleft()
            unknown = Adapter(command.name, command.path, "")
            self._load(unknown, partial(self._answer, router, command.id))
            return
        for digest, adapter in wanted.items():
            if digest not in self.digests and now >= self._failures.get(digest, ("", 0))[1]:
                self._load(adapter, partial(self._note_failure, digest))
                return

    def _all_wanted(self) -> Iterable[Adapter]:
        """With what was loaded through a router that has since left, and what one is loading."""
        yield from self._flagged
        yield from (change.adapter for change in self._changes.values() if change.adapter)
        for adapters in self._wanted.values():
            yield from adapters
        yield from self._trials.values()

    def _load(self, adapter: Adapter, done: Done) -> None:
        def attempt() -> None:
            result: Adapter | str
            try:
                result, hold = self._read(adapter)
                calls = Future[list[Future[None]]]()  # only the engine's thread may call the ranks
                self._post(lambda: calls.set_result(self._group.call(hold)))
                for holding in calls.result():
                    holding.result()
            except Exception as error:  # no file of an adapter may end the worker's streams
                result = _refusal(adapter.name, error)
            self._post(partial(self._finish, result, done))

        self._is_loading = True
        Thread(target=attempt, name="adapters", daemon=True).start()

    def _read(self, adapter: Adapter) -> tuple[Adapter, HoldAdapter]:
        """On this rank. Without a digest, any content will do."""
        folder, revision = find_adapter(adapter.path, adapter.revision)
        digest = self._held.read(folder, adapter.digest or None)
        found = Adapter(adapter.name, adapter.path, digest, revision)
        return found, HoldAdapter(str(folder), digest)

    def _finish(self, result: Adapter | str, done: Done) -> None:
        self._is_loading = False
        if isinstance(result, Adapter):
            self.digests.add(result.digest)
            self._failures.pop(result.digest, None)
            log.info("Loaded the adapter %s from %s", result.name, result.path)
        done(result)
        self._note_change()

    def _answer(self, router: str, id: int, result: Adapter | str) -> None:
        if router in self._wanted:
            self._readings[router] = Reading(id, result)
            if isinstance(result, Adapter):
                self._trials[router] = result

    def _note_failure(self, digest: str, result: Adapter | str) -> None:
        if isinstance(result, str):
            if digest not in self._failures:
                log.error("%s", result)
            self._failures[digest] = result, time.monotonic() + RETRY_S

    def _note_change(self) -> None:
        self._review_at = 0.0
        self._stale = set(self._wanted)


def _refusal(name: str, error: Exception) -> str:
    why = str(error) if isinstance(error, SetupError) else f"{error!r}."
    return f"Cannot serve the adapter {name}. {why}"
