"""The models behind one router. Each has a Dispatcher, and they share no worker, queue or index."""

import secrets
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric

from baton.loading.identity import differences
from baton.protocol.messages import Command, Load, WorkerInfo
from baton_router.dispatch import Dispatcher
from baton_router.launcher import Launcher
from baton_router.sequence import RemoteWorker


class Models:
    def __init__(self, dispatchers: Sequence[Dispatcher], launcher: Launcher | None = None) -> None:
        self.dispatchers = dispatchers
        self.launcher = launcher
        self.options = dispatchers[0].options  # for those that are the same in every model
        self.id = secrets.token_hex(4)  # by which workers know this router
        self.redis_up: bool | None = None
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="baton", registry=self.registry)
        self.registry.register(self)

    def workers(self) -> Iterator[tuple[Dispatcher, RemoteWorker]]:
        for dispatcher in self.dispatchers:
            for worker in dispatcher.workers.values():
                yield dispatcher, worker

    def find(self, worker_id: str) -> tuple[Dispatcher, RemoteWorker] | None:
        for dispatcher in self.dispatchers:
            if worker := dispatcher.workers.get(worker_id):
                return dispatcher, worker
        return None

    def join(
        self, info: WorkerInfo, load: Load, send: Callable[[Command], None]
    ) -> tuple[Dispatcher, RemoteWorker]:
        """A worker of no model here is listed with the first, as foreign."""
        owner = self._owner(info)
        if isinstance(owner, str):
            return self.dispatchers[0], self.dispatchers[0].join(info, load, send, foreign=owner)
        return owner, owner.join(info, load, send)

    def drain(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.drain()

    def collect(self) -> Iterator[Metric]:
        """One model's series have no `model` label, since a query may name its labels exactly."""
        if self.redis_up is not None:
            yield GaugeMetricFamily("baton_redis_up", "Whether Redis answers.", self.redis_up)
        families: dict[str, Metric] = {}
        for dispatcher in self.dispatchers:
            label = {"model": dispatcher.name} if len(self.dispatchers) > 1 else {}
            for family in dispatcher.metrics.registry.collect():
                samples, family.samples = family.samples, []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | label) for sample in samples
                ]
        yield from families.values()

    def _owner(self, info: WorkerInfo) -> Dispatcher | str:
        """The worker's model, or why it has none. Its Fleet goes on to check the identity."""
        if info.names:
            named = (each for each in self.dispatchers if set(each.names) & set(info.names))
            return next(named, f"it serves {info.names[0]}, which this router does not")
        # A worker that is too old to describe its model is from when the router had only one.
        if len(self.dispatchers) == 1 or not info.identity:
            return self.dispatchers[0]
        fitting = [each for each in self.dispatchers if each.model == info.model] or [
            each for each in self.dispatchers if not differences(info.identity, each.fleet.identity)
        ]
        if len(fitting) > 1:
            names = " or ".join(each.name for each in fitting)
            return f"it could serve {names}: start it with --served-model-name"
        return fitting[0] if fitting else "no model here has its architecture and tokenizer"
