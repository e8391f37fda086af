"""Keeps a router and its workers running on this machine. `serve` decides what they are."""

import asyncio
import contextlib
import http.client
import json
import logging
import socket
import time
from collections.abc import Coroutine
from typing import Any

from baton.errors import SetupError
from baton.protocol.connection import Connection, dial, join_address
from baton.protocol.listener import listen
from baton.protocol.messages import VERSION, Hello
from baton_launcher.child import Child
from baton_launcher.processes import LocalFleet, ManagedProcess
from baton_launcher.roles import RouterService
from baton_router.launcher import Launched, Roster, Start, Switched

log = logging.getLogger(__name__)

RESTART_WINDOW_S = 300.0
EXIT_GRACE_S = 3.0
PROGRESS_EVERY_S = 20.0
ROSTER_EVERY_S = 1.0
POLL_S = 0.05


class Supervisor:
    """`start`, then `watch`, and in any case `stop`. Cancel the first two at any time."""

    def __init__(self, router: ManagedProcess, fleet: LocalFleet, max_restarts: int) -> None:
        assert isinstance(router.assignment.service, RouterService)
        self.settings = router.assignment.service
        self._router = router
        self._fleet = fleet
        self._max_restarts = max_restarts
        self._children: list[Child] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(router.host, router.host)
        self.url = f"http://{join_address(self._host, router.port)}"

    async def start(self) -> None:
        """Returns once the router has every worker. Raises SetupError if any process exits."""
        workers = list(self._fleet.workers)
        for process in workers:
            await self._spawn(process)
        link, far_link = socket.socketpair()
        await self._spawn(self._router, far_link)
        self._link = Connection(*await asyncio.open_connection(sock=link))
        self._send_roster()
        processes, began = [*workers, self._router], time.monotonic()
        ready = asyncio.create_task(self._all_ready())
        ends = [ready, *(process.child.exited for process in processes)]
        try:
            while not any(end.done() for end in ends):
                done, _ = await asyncio.wait(
                    ends, timeout=PROGRESS_EVERY_S, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    late = ", ".join(process.name for process in workers if not process.ready)
                    waited = time.monotonic() - began
                    log.info("Waiting for %s (%.0f s so far)", late or "the router", waited)
        finally:
            ready.cancel()
        for process in processes:
            if process.child.exited.done():
                raise SetupError(process.exit_reason)
        ready.result()

    async def watch(self) -> None:
        """Keeps the workers until the router exits. Raises SetupError if serving cannot go on."""
        for process in self._fleet.workers:
            self._begin(self._keep(process))
        self._begin(self._obey())
        router = self._router.child.exited
        try:
            while not router.done():
                await asyncio.wait(
                    [router, *self._tasks],
                    timeout=ROSTER_EVERY_S,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in [task for task in self._tasks if task.done()]:
                    self._tasks.remove(task)
                    task.result()
                self._send_roster()
        finally:
            for task in self._tasks:
                task.cancel()
        if router.result():
            raise SetupError(self._router.exit_reason)

    async def drain(self) -> None:
        """Let the running requests finish. The router bounds how long that takes."""
        self._router.child.terminate()
        limit = self.settings.router.drain_timeout + EXIT_GRACE_S
        await asyncio.wait([self._router.child.exited], timeout=limit)
        if self._fleet.options.disk_cache_dir:
            log.info("Letting workers write their prefixes to disk")
            for child in self._children:
                child.terminate()
            limit = self._fleet.options.drain_timeout + EXIT_GRACE_S
            await asyncio.wait([child.exited for child in self._children], timeout=limit)

    async def stop(self) -> None:
        for child in self._children:
            child.kill()
        await asyncio.gather(*(child.exited for child in self._children))

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(work))

    def _send_roster(self) -> None:
        workers = self._fleet.workers.items()
        self._link.send(Roster({process.address: share.model for process, share in workers}))

    async def _obey(self) -> None:
        with contextlib.suppress(ConnectionError):  # `watch` sees the router exit
            while True:
                match await self._link.receive(Start | Switched):
                    case Switched(address, role):
                        self._fleet.switch(address, role)
                    case Start() as command:
                        self._begin(self._grow(command))

    async def _grow(self, command: Start) -> None:
        try:
            added = self._fleet.grow(command.model, command.roles)
        except SetupError as error:
            self._link.send(Launched(command.id, str(error)))
            return
        errors = await asyncio.gather(*map(self._launch, added))
        self._send_roster()
        self._link.send(Launched(command.id, next(filter(None, errors), None)))

    async def _launch(self, process: ManagedProcess) -> str | None:
        """A worker that fails to start is given up, and the fleet goes on. Returns the reason."""
        log.info("Starting %s on %s", process.name, self._fleet.workers[process].engine.device)
        await self._spawn(process)
        greeting = asyncio.create_task(self._greet(process))
        try:
            await asyncio.wait(
                [greeting, process.child.exited], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            greeting.cancel()
        if process.ready:
            self._begin(self._keep(process))
            return None
        del self._fleet.workers[process]
        log.error("%s did not start: %s", process.name, process.exit_reason)
        return process.exit_reason

    async def _spawn(self, process: ManagedProcess, *link: socket.socket) -> None:
        sockets = process.listener, *link
        process.child = await Child.start(process.assignment, sockets, process.environment)
        self._children = [child for child in self._children if not child.exited.done()]
        self._children.append(process.child)

    async def _keep(self, process: ManagedProcess) -> None:
        """One model that is left without decode workers does not end the others."""
        drained = await self._restart(process)
        del self._fleet.workers[process]
        if not drained and all(share.role != "decode" for share in self._fleet.workers.values()):
            raise SetupError(f"No decode worker is left: {process.exit_reason}")

    async def _restart(self, process: ManagedProcess) -> bool:
        """True once the worker has drained, and False once it has died too often."""
        restarts: list[float] = []
        while await asyncio.shield(process.child.exited):
            now = time.monotonic()
            restarts = [then for then in restarts if now - then < RESTART_WINDOW_S]
            if len(restarts) >= self._max_restarts:
                log.error("%s It has used up --max-restarts, and stays down.", process.exit_reason)
                return False
            restarts.append(now)
            log.warning("%s Restarting %s.", process.exit_reason, process.name)
            try:
                process.listener = listen(process.host, process.port)
            except SetupError:
                log.error(
                    "Another process took port %d, so %s stays down.", process.port, process.name
                )
                return False
            if process.child.error:
                # What it lacks, such as its predecessor's GPU memory, may yet come back.
                await asyncio.sleep(len(restarts))
            await self._spawn(process)
        log.info("%s has drained, and stays down.", process.name)
        return True

    async def _all_ready(self) -> None:
        await asyncio.gather(*map(self._greet, self._fleet.workers))
        while not await asyncio.to_thread(self._router_has_workers):
            await asyncio.sleep(POLL_S)

    async def _greet(self, process: ManagedProcess) -> None:
        token = self.settings.router.fleet_token
        hello = Hello(VERSION, token, "launcher", "router", checks_names=True)
        while not process.ready:
            try:
                connection, _ = await dial(process.address, hello)
            except ConnectionError:
                await asyncio.sleep(POLL_S)
            else:
                connection.abort()
                process.ready = True

    def _router_has_workers(self) -> bool:
        """One decode worker makes the router ready, but the first request should find them all."""
        try:
            if self._get("/ready")[0] != 200:
                return False
            status, body = self._get("/admin/workers")
        except (OSError, http.client.HTTPException):
            return False
        # Off loopback and without an admin key, the router tells nobody.
        return status != 200 or len(json.loads(body)) == len(self._fleet.workers)

    def _get(self, path: str) -> tuple[int, bytes]:
        key = self.settings.api.admin_key
        connection = http.client.HTTPConnection(self._host, self._router.port, timeout=5)
        try:
            connection.request(
                "GET", path, headers={"Authorization": f"Bearer {key}"} if key else {}
            )
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()
