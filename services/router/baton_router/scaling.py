"""Changes one model's pools while they serve: by switching, starting and draining workers."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from baton.protocol.messages import Role, Switch
from baton_router.dispatch import Dispatcher
from baton_router.fleet import WorkerView
from baton_router.launcher import Launcher
from baton_router.sequence import RemoteWorker

POLL_S = 0.02
# Beyond a drain's own timeout, for the worker to exit or to be dialed again.
GRACE_S = 15.0

_OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


class CannotChange(Exception):
    """The message says why, and what to do."""


@dataclass
class Changes:
    start: list[Role] = field(default_factory=list)
    switch: list[WorkerView] = field(default_factory=list)
    drain: list[WorkerView] = field(default_factory=list)


def plan(workers: Iterable[WorkerView], wanted: Mapping[Role, int]) -> Changes:
    """A role that is not in `wanted` keeps its size.

    A spare worker takes the other role if that is short, which loads no weights. Those with the
    fewest sequences to move, and then the least in their caches, are the spare ones.
    """
    ranked = sorted(workers, key=lambda view: (view.sequences, view.load.pages.cached))
    pools = {role: [view for view in ranked if view.info.role == role] for role in _OTHER}
    lacking = {role: wanted.get(role, len(pool)) - len(pool) for role, pool in pools.items()}
    changes = Changes()
    for role, pool in pools.items():
        spare, needed = max(-lacking[role], 0), max(lacking[_OTHER[role]], 0)
        switching = [view for view in pool if not _objection(view)][: min(spare, needed)]
        lacking[_OTHER[role]] -= len(switching)
        changes.switch += switching
        changes.drain += [view for view in pool if view not in switching][: spare - len(switching)]
    changes.start = [role for role, count in lacking.items() for _ in range(count)]
    return changes


def _objection(view: WorkerView) -> str | None:
    if not view.info.can_switch:
        return "it is too old: upgrade it"
    if view.info.role == "decode" and not view.info.can_hand_off:
        return "it has no NIXL, and a prefill worker must hand off"
    return None


class Scaler:
    def __init__(self, dispatcher: Dispatcher, launcher: Launcher | None) -> None:
        self._dispatcher = dispatcher
        self._launcher = launcher
        self._is_scaling = False

    async def switch(self, worker: RemoteWorker, role: Role) -> RemoteWorker:
        """Returns once the worker is back, in that role."""
        view, workers = worker.view, self._dispatcher.workers
        if view.info.role == role and not view.draining:
            return worker
        if objection := self._objection_to_switch(view):
            raise CannotChange(f"Worker {view.id} cannot become a {role} worker: {objection}.")
        view.drain()
        worker.send(Switch(role))
        await self._wait(
            lambda: view.id not in workers or workers[view.id].view.info.role != role,
            f"Worker {view.id} has not come back as a {role} worker: see its log.",
        )
        if self._launcher:
            self._launcher.switched(view.info.address, role)
        return workers[view.id]

    async def scale(self, wanted: Mapping[Role, int]) -> None:
        """Returns once the pools have these sizes. Workers come before any leaves."""
        if self._is_scaling:
            raise CannotChange(f"{self._dispatcher.name} is being scaled already: wait for that.")
        self._is_scaling = True
        try:
            await self._scale(wanted)
        finally:
            self._is_scaling = False

    async def _scale(self, wanted: Mapping[Role, int]) -> None:
        await self._settle()
        dispatcher, fleet = self._dispatcher, self._dispatcher.fleet
        if len(fleet.groups) > 1:
            raise CannotChange(
                "Streams cannot move between this model's workers, which differ in weights or "
                "cache layout: finish the rollout first, or choose with `baton drain`."
            )
        if start := self._plan(wanted).start:
            await self._start(start)
            await self._settle()
        # Planned anew, since a start takes minutes, and loads change meanwhile.
        for view in self._plan(wanted).switch:
            if worker := dispatcher.workers.get(view.id):
                await self.switch(worker, _OTHER[view.info.role])
        for view in self._plan(wanted).drain:
            dispatcher.drain_worker(dispatcher.workers[view.id])
        await self._settle()
        if self._plan(wanted) != Changes():
            raise CannotChange("Workers came or went meanwhile: see `baton status`, and try again.")

    def _plan(self, wanted: Mapping[Role, int]) -> Changes:
        views = self._dispatcher.fleet.workers.values()
        return plan((view for view in views if view.available), wanted)

    async def _start(self, roles: list[Role]) -> None:
        if self._launcher is None:
            raise CannotChange(
                f"That takes {len(roles)} more workers, and only `baton serve` can start any. "
                f"Run `baton {roles[0]}` yourself, or on Kubernetes scale the Deployment."
            )
        if error := await self._launcher.start(self._dispatcher.name, roles):
            raise CannotChange(error)

    def _objection_to_switch(self, view: WorkerView) -> str | None:
        if view.foreign:
            return view.foreign
        if not view.available:
            return "it is stalled" if view.load.stalled else "it is draining"
        decoders = self._dispatcher.fleet.groups[view.fingerprint].decode.values()
        if [each for each in decoders if each.available] == [view]:
            return "no other decode worker could take its streams"
        return _objection(view)

    async def _settle(self) -> None:
        """Wait for the workers that are on their way in or out, so that all can be counted."""

        def moving() -> bool:
            views = self._dispatcher.fleet.workers.values()
            roster = self._launcher.roster if self._launcher else {}
            listed = {address for address in roster if roster[address] == self._dispatcher.name}
            absent = listed - {view.info.address for view in views}
            return bool(absent) or any(view.draining and not view.load.stalled for view in views)

        await self._wait(moving, "A worker is still draining or restarting: try again later.")

    async def _wait(self, is_pending: Callable[[], bool], complaint: str) -> None:
        try:
            async with asyncio.timeout(self._dispatcher.options.drain_timeout + GRACE_S):
                while is_pending():
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            raise CannotChange(complaint) from None
