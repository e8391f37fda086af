"""Keeps a router and its workers running on this machine. `serve` decides what they are."""

import asyncio
import http.client
import json
import logging
import signal
import socket
import time
from dataclasses import dataclass, field

from baton.errors import SetupError
from baton.protocol.connection import dial, join_address
from baton.protocol.listener import listen
from baton.protocol.messages import VERSION, Hello
from baton_launcher.child import Assignment, Child
from baton_launcher.roles import RouterService, WorkerService

log = logging.getLogger(__name__)

RESTART_WINDOW_S = 300.0
EXIT_GRACE_S = 3.0
PROGRESS_EVERY_S = 20.0
POLL_S = 0.05


@dataclass
class ManagedProcess:
    """The router or one worker. It keeps its name and port while its child process is restarted."""

    assignment: Assignment
    listener: socket.socket
    environment: dict[str, str]
    child: Child = field(init=False)
    ready: bool = False

    def __post_init__(self) -> None:
        self.name = self.assignment.name
        self.host, self.port = self.listener.getsockname()[:2]

    @property
    def exit_reason(self) -> str:
        if self.child.error:
            return self.child.error
        status = self.child.exited.result()
        if status == -signal.SIGKILL:
            return f"{self.name} was killed, perhaps for lack of memory."
        if status < 0:
            return f"{self.name} was ended by a signal: {signal.strsignal(-status)}."
        return f"{self.name} exited with status {status}."


class Supervisor:
    """`start`, then `watch`, and in any case `stop`. Cancel the first two at any time."""

    def __init__(
        self, router: ManagedProcess, workers: list[ManagedProcess], max_restarts: int
    ) -> None:
        assert isinstance(router.assignment.service, RouterService)
        self.settings = router.assignment.service
        self._router = router
        self._workers = workers
        self._max_restarts = max_restarts
        self._children: list[Child] = []
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(router.host, router.host)
        self.url = f"http://{join_address(self._host, router.port)}"

    async def start(self) -> None:
        """Returns once the router has every worker. Raises SetupError if any process exits."""
        processes = [*self._workers, self._router]
        for process in processes:
            await self._spawn(process)
        began = time.monotonic()
        ready = asyncio.create_task(self._all_ready())
        ends = [ready, *(process.child.exited for process in processes)]
        try:
            while not any(end.done() for end in ends):
                done, _ = await asyncio.wait(
                    ends, timeout=PROGRESS_EVERY_S, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    late = ", ".join(process.name for process in self._workers if not process.ready)
                    waited = time.monotonic() - began
                    log.info("Waiting for %s (%.0f s so far)", late or "the router", waited)
        finally:
            ready.cancel()
        for process in processes:
            if process.child.exited.done():
                raise SetupError(process.exit_reason)
        ready.result()

    async def watch(self) -> None:
        """Restarts workers until the router exits. Raises SetupError if serving cannot go on."""
        keepers = {asyncio.create_task(self._keep(process)): process for process in self._workers}
        router = self._router.child.exited
        try:
            while not router.done():
                await asyncio.wait([router, *keepers], return_when=asyncio.FIRST_COMPLETED)
                for keeper in [keeper for keeper in keepers if keeper.done()]:
                    process = keepers.pop(keeper)
                    drained = keeper.result()
                    if not drained and not any(map(_decodes, keepers.values())):
                        raise SetupError(f"No decode worker is left: {process.exit_reason}")
        finally:
            for keeper in keepers:
                keeper.cancel()
        if router.result():
            raise SetupError(self._router.exit_reason)

    async def drain(self) -> None:
        """Let the running requests finish. The router bounds how long that takes."""
        self._router.child.terminate()
        limit = self.settings.router.drain_timeout + EXIT_GRACE_S
        await asyncio.wait([self._router.child.exited], timeout=limit)

    async def stop(self) -> None:
        """Workers hold nothing that outlasts their router, so there is nothing to wait for."""
        for child in self._children:
            child.kill()
        await asyncio.gather(*(child.exited for child in self._children))

    async def _spawn(self, process: ManagedProcess) -> None:
        process.ready = False
        process.child = await Child.start(process.assignment, process.listener, process.environment)
        self._children = [child for child in self._children if not child.exited.done()]
        self._children.append(process.child)

    async def _keep(self, process: ManagedProcess) -> bool:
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
        await asyncio.gather(*map(self._greet, self._workers))
        while not await asyncio.to_thread(self._router_has_workers):
            await asyncio.sleep(POLL_S)

    async def _greet(self, process: ManagedProcess) -> None:
        token = self.settings.router.fleet_token
        hello = Hello(VERSION, token, "launcher", "router", checks_names=True)
        while not process.ready:
            try:
                connection, _ = await dial(join_address(process.host, process.port), hello)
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
        return status != 200 or len(json.loads(body)) == len(self._workers)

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


def _decodes(process: ManagedProcess) -> bool:
    service = process.assignment.service
    return isinstance(service, WorkerService) and service.role == "decode"
