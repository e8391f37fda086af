"""A worker's sockets, served on their own thread so that no step delays a heartbeat."""

import asyncio
import atexit
import hmac
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import uvloop
from msgspec import Struct
from msgspec.structs import replace

from baton.handoff.peer_connection import keep_pinging
from baton.options import WorkerOptions
from baton.protocol.connection import MAX_HELLO_BYTES, Connection, speaks
from baton.protocol.messages import (
    HEARTBEAT_S,
    ROUTER_SILENCE_S,
    VERSION,
    Cancel,
    Command,
    Generate,
    Hello,
    Ping,
    Refusal,
    Update,
    Welcome,
)
from baton.protocol.peers import PEER_SILENCE_S, Commit, Ended, FromSender, Offer
from baton.protocol.tokens import count
from baton.worker.checks import objection_to
from baton.worker.intake import Intake, Prepared, Preparer

if TYPE_CHECKING:
    from baton.worker.worker import Worker

log = logging.getLogger(__name__)

HELLO_TIMEOUT_S = 10.0
CLOSE_S = 2.0


class Network:
    """It hands what arrives to the worker's own thread: in order, but for jobs to be prepared."""

    def __init__(self, options: WorkerOptions) -> None:
        self.loop = uvloop.new_event_loop()
        self._token = options.fleet_token.encode()
        self._needs_name = bool(options.served_model_name) and not options.serve_old_routers
        self._connections: set[Connection] = set()
        self._routers: set[Connection] = set()
        self._thread = threading.Thread(target=self.loop.run_forever, name="network", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def serve(self, listener: socket.socket, worker: "Worker") -> None:
        accept = partial(self._accept, worker, Preparer(worker.engine.runner.grammars))
        self.start(asyncio.start_server(accept, sock=listener, backlog=1024)).result()

    def hang_up_on_routers(self) -> None:
        """After what was sent to them has left."""

        async def hang_up() -> None:
            await asyncio.gather(*(connection.close() for connection in self._routers))

        self.start(hang_up())

    def close(self) -> None:
        """Give what was sent a moment to leave, and cancelled tasks a moment to tidy up."""

        async def flush() -> None:
            closing = [connection.close() for connection in self._connections]
            ending = [task for task in asyncio.all_tasks() if task.cancelling()]
            everything = asyncio.gather(*closing, *ending, return_exceptions=True)
            await asyncio.wait_for(everything, CLOSE_S)

        self.start(flush()).exception()

    def _stop(self) -> None:
        """uvloop crashes the process if anything arrives once the interpreter is gone."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(CLOSE_S)

    async def _accept(
        self,
        worker: "Worker",
        preparer: Preparer,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        connection = Connection(reader, writer)
        self._connections.add(connection)
        try:
            hello = await asyncio.wait_for(
                connection.receive(Hello, MAX_HELLO_BYTES), HELLO_TIMEOUT_S
            )
            if objection := self._objection(hello):
                log.warning("Refused a connection: %s", objection)
                connection.send(Refusal(objection))
                await connection.close()
                return
            connection.send(Welcome(worker.info, restores_jobs=True))
            serve = self._serve_router if hello.kind == "router" else self._serve_peer
            async with asyncio.TaskGroup() as tasks:
                await serve(worker, connection, hello, Intake(preparer, tasks))
        except* (ConnectionError, TimeoutError):
            pass
        finally:
            self._connections.remove(connection)
            connection.abort()

    def _objection(self, hello: Hello) -> str | None:
        if not hmac.compare_digest(hello.token.encode(), self._token):
            return "the fleet token is wrong"
        if not speaks(hello.version):
            return f"protocol version {hello.version} does not work with this worker's {VERSION}"
        if self._needs_name and hello.kind == "router" and not hello.checks_names:
            return "the router is too old to tell models apart: see --serve-old-routers"
        return None

    async def _serve_router(
        self, worker: "Worker", connection: Connection, hello: Hello, intake: Intake
    ) -> None:
        router = hello.sender
        latest: Update | None = None

        def deliver(update: Update) -> None:
            nonlocal latest
            latest = update
            connection.send(update if hello.knows_tiers else replace(update, tiers={}))

        def take(command: Generate) -> None:
            def generate(prepared: Prepared | str) -> None:
                worker.post(partial(worker.generate, router, command, prepared))

            job, model = command.job, worker.engine.runner.model
            limits = model.vocab, worker.info.max_model_len, model.vision is not None
            if objection := objection_to(job, *limits):
                generate(objection)
            else:
                is_new = count(job.tokens) == job.prompt_len  # a stream is never shed
                intake.take((job.request, job.attempt), job, is_new, generate)

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                if latest:
                    connection.send(Update(worker.with_health(latest.load)))

        send: Callable[[Update], Any] = partial(self.loop.call_soon_threadsafe, deliver)
        # Until the engine's thread has taken the router in, the last load has to do.
        latest = Update(worker.load)
        worker.post(partial(worker.router_joined, router, send))
        beats = asyncio.create_task(beat())
        self._routers.add(connection)
        try:
            while True:
                command = await asyncio.wait_for(connection.receive(Command), ROUTER_SILENCE_S)
                if isinstance(command, Cancel):
                    intake.drop((command.request, command.attempt))
                if isinstance(command, Generate):
                    take(command)
                elif not isinstance(command, Ping):
                    worker.post(partial(worker.obey, router, command))
        finally:
            beats.cancel()
            self._routers.remove(connection)
            worker.post(partial(worker.router_left, router, send))

    async def _serve_peer(
        self, worker: "Worker", connection: Connection, hello: Hello, intake: Intake
    ) -> None:
        if worker.receiver is None:
            return
        sender = hello.sender
        reply: Callable[[Struct], Any] = partial(self.loop.call_soon_threadsafe, connection.send)

        def hear(message: Offer | Commit | Ended, prepared: Prepared = None) -> None:
            worker.post(partial(worker.hear_peer, sender, message, reply, prepared))

        worker.post(partial(worker.receiver.connected, sender, reply))
        pings = asyncio.create_task(keep_pinging(connection))
        try:
            while True:
                message = await asyncio.wait_for(connection.receive(FromSender), PEER_SILENCE_S)
                if isinstance(message, Ended):
                    intake.drop(message.id)
                if isinstance(message, Offer):
                    # The sender's seats bound its offers, and it has done their prefill.
                    intake.take(message.id, message.job, False, partial(hear, message))
                elif not isinstance(message, Ping):
                    hear(message)
        finally:
            pings.cancel()
            worker.post(partial(worker.receiver.disconnected, reply))
