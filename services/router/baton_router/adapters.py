"""One model's LoRA adapters: which version each name stands for, and which workers hold it."""

import asyncio
import logging
import time
from collections.abc import Callable, Container, Iterable
from itertools import count

from baton.protocol.adapters import (
    Adapter,
    AdapterReport,
    Change,
    KeepAdapters,
    ReadAdapter,
    merge,
)
from baton_router import features
from baton_router.generation import GenerationError
from baton_router.sequence import RemoteWorker

log = logging.getLogger(__name__)

LINGER_S = 5.0  # a version outlasts its name by this much, for the requests being prepared
READ_TIMEOUT_S = 600.0  # it may have to download
POLL_S = 0.01


class Adapters:
    def __init__(
        self, model_names: Container[str], in_use: Callable[[], Iterable[Adapter | None]]
    ) -> None:
        """`in_use` gives the adapter of each live sequence."""
        self.named: dict[str, Adapter] = {}  # replaced and never changed, so any thread may read it
        self.reports: dict[RemoteWorker, AdapterReport] = {}
        self._model_names = model_names
        self._in_use = in_use
        self._flagged: dict[str, Adapter] = {}
        self._changes: dict[str, Change] = {}
        self._retired: dict[Adapter, asyncio.TimerHandle] = {}
        self._told: dict[RemoteWorker, KeepAdapters] = {}
        self._ids = count(1)
        self._changing = asyncio.Lock()

    def report(self, worker: RemoteWorker, report: AdapterReport) -> None:
        for adapter in report.flagged if worker not in self.reports else ():
            if adapter.name in self._model_names:
                log.error("adapter %s is not served, since that is the model's name", adapter.name)
        self.reports[worker] = report
        view = worker.view
        view.features = frozenset((*view.info.features, *map(features.holding, report.held)))
        merge(self._changes, report.changes)
        self._settle()

    def lose(self, worker: RemoteWorker, others_remain: bool) -> None:
        """The last worker's names stay, so that their requests wait for a worker as others do."""
        self.reports.pop(worker, None)
        self._told.pop(worker, None)
        if others_remain:
            self._settle()

    def keep(self, adapter: Adapter) -> None:
        """Have the workers hold a version for as long as a sequence uses it."""
        if self.named.get(adapter.name) != adapter and adapter not in self._retired:
            self._linger(adapter)
            self._tell()

    def on(self, worker: RemoteWorker) -> dict[str, str] | None:
        """Each name's state on a worker that takes adapters."""
        if (report := self.reports.get(worker)) is None:
            return None
        states = dict.fromkeys(report.held, "loaded") | report.failures
        return {name: states.get(each.digest, "loading") for name, each in self.named.items()}

    async def load(self, name: str, path: str, replace: bool) -> None:
        """Raises GenerationError, with nothing changed, unless every worker can serve it."""
        async with self._changing:
            if name in self.named and not replace:
                problem = f"The adapter `{name}` is loaded already: set load_inplace to replace it."
                raise GenerationError(400, problem)
            await self._change(name, await self._read(name, path))

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name not in self.named:
                raise GenerationError(404, f"There is no adapter `{name}`: see /v1/models.")
            await self._change(name, None)

    async def _read(self, name: str, path: str) -> Adapter:
        command, asked = ReadAdapter(next(self._ids), name, path), list(self.reports)
        for worker in asked:
            worker.send(command)
        await self._until(asked, lambda each: bool(each.reading and each.reading.id == command.id))
        found: dict[str, tuple[str, Adapter]] = {}
        for worker in asked:
            reading = self.reports[worker].reading if worker in self.reports else None
            if reading and reading.id == command.id:
                if isinstance(reading.result, str):
                    raise GenerationError(400, f"{reading.result} (On worker {worker.view.id}.)")
                found[reading.result.digest] = worker.view.id, reading.result
        if len(found) > 1:
            workers = " and ".join(worker for worker, _ in found.values())
            raise GenerationError(400, f"Workers {workers} find different adapters at {path}.")
        if not found:
            problem = "No worker takes adapters now: start the workers with --enable-lora."
            raise GenerationError(503 if asked else 400, problem)
        return found.popitem()[1][1]

    async def _change(self, name: str, adapter: Adapter | None) -> None:
        """Returns once the workers have it, and so have told the other routers."""
        before, flagged = self._changes.get(name), self._flagged.get(name)
        serial = max(time.time_ns(), before.serial + 1 if before else 0)
        change = Change(name, serial, adapter, flagged.digest if flagged else "")
        self._changes[name] = change
        self._settle()

        def knows(report: AdapterReport) -> bool:
            return any(each.name == name and each.order >= change.order for each in report.changes)

        await self._until(list(self.reports), knows)

    async def _until(
        self, workers: list[RemoteWorker], answered: Callable[[AdapterReport], bool]
    ) -> None:
        deadline = time.monotonic() + READ_TIMEOUT_S
        for worker in workers:
            while not (worker.lost or worker.view.load.stalled or answered(self.reports[worker])):
                if time.monotonic() > deadline:
                    problem = f"Worker {worker.view.id} did not answer in {READ_TIMEOUT_S:g} s."
                    raise GenerationError(504, problem)
                await asyncio.sleep(POLL_S)

    def _settle(self) -> None:
        reports = sorted(self.reports.values(), key=lambda report: report.started)
        self._flagged = {each.name: each for report in reports for each in report.flagged}
        named: dict[str, Adapter | None] = {**self._flagged}
        for name, change in sorted(self._changes.items()):
            if name not in self._flagged or self._flagged[name].digest == change.overrides:
                named[name] = change.adapter
        before = self.named
        self.named = {n: each for n, each in named.items() if each and n not in self._model_names}
        for adapter in set(self.named.values()) - set(before.values()):
            log.info("adapter %s is %s, from %s", adapter.name, adapter.digest[:12], adapter.path)
        for adapter in set(before.values()) - set(self.named.values()):
            log.info("adapter %s is no longer %s", adapter.name, adapter.digest[:12])
            self._linger(adapter)
        self._tell()

    def _linger(self, adapter: Adapter) -> None:
        if timer := self._retired.get(adapter):
            timer.cancel()
        self._retired[adapter] = asyncio.get_running_loop().call_later(
            LINGER_S, self._release, adapter
        )

    def _release(self, adapter: Adapter) -> None:
        if adapter in self._in_use():
            self._linger(adapter)
        else:
            del self._retired[adapter]
            self._tell()

    def _tell(self) -> None:
        command = KeepAdapters(list(self._changes.values()), [*self.named.values(), *self._retired])
        for worker in self.reports:
            if self._told.get(worker) != command:
                self._told[worker] = command
                worker.send(command)
