"""The connection to one address: dial, heartbeats, and dial again when the worker is lost."""

import asyncio
import logging

from baton.protocol.connection import Connection, RefusedError, dial
from baton.protocol.messages import HEARTBEAT_S, VERSION, Hello, Ping, Update, WorkerInfo
from baton_router.models import Models

log = logging.getLogger(__name__)

# A loading worker leaves the dial unanswered, and so does a host that has vanished.
DIAL_S = 10.0
MIN_RETRY_S = 0.05
MAX_RETRY_S = 1.0


class Dialer:
    def __init__(self, address: str, models: Models) -> None:
        self.address = address
        self.connected = False
        self._models = models
        self._silent_beats = 0

    async def run(self) -> None:
        """Serve whichever worker answers at the address, until cancelled."""
        token = self._models.options.fleet_token
        hello = Hello(
            VERSION, token, self._models.id, "router", checks_names=True, knows_tiers=True
        )
        retry_s, complaint = MIN_RETRY_S, ""
        while True:
            try:
                async with asyncio.timeout(DIAL_S):
                    connection, info = await dial(self.address, hello)
            except (ConnectionError, TimeoutError) as error:
                if isinstance(error, RefusedError) and str(error) != complaint:
                    complaint = str(error)
                    log.error("the worker at %s refuses this router: %s", self.address, error)
            else:
                if await self._serve(connection, info):
                    retry_s, complaint = MIN_RETRY_S, ""
            await asyncio.sleep(retry_s)
            retry_s = min(retry_s * 2, MAX_RETRY_S)

    async def _serve(self, connection: Connection, info: WorkerInfo) -> bool:
        """Pass on the worker's updates until it is lost. Says whether it is worth dialing soon."""
        models, worker, reason = self._models, None, "the router is stopping"
        self._silent_beats = 0
        heartbeat = asyncio.create_task(self._beat(connection))
        try:
            update = await connection.receive(Update)
            if models.find(info.id):  # one worker under two addresses
                return False
            dispatcher, worker = models.join(info, update.load, connection.send)
            self.connected = True
            while True:
                self._silent_beats = 0
                dispatcher.update(worker, update)
                update = await connection.receive(Update)
        except ConnectionError as error:
            timeout = models.options.worker_timeout
            reason = f"it was silent for {timeout:g} s" if heartbeat.done() else str(error)
            return worker is not None
        except Exception:
            # A new connection starts from a snapshot, which mends whatever was half applied.
            log.exception("cannot apply an update from worker %s", info.id)
            reason = "its update made no sense"
            return False
        finally:
            self.connected = False
            heartbeat.cancel()
            connection.abort()
            if worker:
                dispatcher.lose(worker, reason)

    async def _beat(self, connection: Connection) -> None:
        # Silence is counted in beats, not by the clock, so that a router that was itself held up
        # does not blame its workers.
        while self._silent_beats * HEARTBEAT_S <= self._models.options.worker_timeout:
            self._silent_beats += 1
            connection.send(Ping())
            await asyncio.sleep(HEARTBEAT_S)
        connection.abort()
