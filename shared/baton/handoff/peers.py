"""A sender's links to its peers, and the word that it owes them about handoffs given up."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from baton.handoff.movers import Movers
from baton.handoff.peer_connection import PeerConnection
from baton.protocol.messages import Hello, Peer
from baton.protocol.peers import Closed, Ended, FromReceiver, Target

REDIAL_S = 1.0
GIVE_UP_S = 600.0


class Peers:
    """Used on the engine's thread. `post` runs a call there."""

    def __init__(
        self,
        hello: Hello,
        loop: asyncio.AbstractEventLoop,
        mover: Movers,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._hello = hello
        self._loop = loop
        self._mover = mover
        self._post = post
        self._connections: dict[Peer, PeerConnection] = {}
        self._targets: dict[Peer, Target] = {}
        # A peer keeps memory in quarantine until it hears Ended, so that is repeated on every
        # new connection until it answers.
        self._owed: dict[Peer, dict[int, Ended]] = {}
        self._down_since: dict[Peer, float] = {}

    def listen(
        self, received: Callable[[Peer, FromReceiver], None], lost: Callable[[Peer, str], None]
    ) -> None:
        self._received, self._lost = received, lost

    @property
    def owes_word(self) -> bool:
        return bool(self._owed)

    def connection(self, peer: Peer) -> PeerConnection:
        if peer not in self._connections:
            connection = self._connections[peer] = PeerConnection(
                peer,
                self._hello,
                self._loop,
                lambda *event: self._post(partial(self._on_message, *event)),
                lambda *event: self._post(partial(self._on_lost, *event)),
            )
            for ended in self._owed.get(peer, {}).values():
                connection.send(ended)
        return self._connections[peer]

    def announce_end(self, peer: Peer, ended: Ended) -> None:
        self.connection(peer).send(ended)
        self._owed.setdefault(peer, {})[ended.id] = ended

    def note_target(self, peer: Peer, target: Target) -> None:
        known = self._targets.get(peer)
        if known and known.agent != target.agent:
            self._mover.forget(known)
        self._targets[peer] = target

    def _on_message(self, connection: PeerConnection, message: FromReceiver) -> None:
        if isinstance(message, Closed) and (owed := self._owed.get(connection.peer)):
            owed.pop(message.id, None)
            if not owed:
                del self._owed[connection.peer]
        self._received(connection.peer, message)

    def _on_lost(self, connection: PeerConnection, reason: str, gone: bool) -> None:
        peer = connection.peer
        self._lost(peer, reason)  # first, so that what it abandons does not dial again at once
        del self._connections[peer]
        now = time.monotonic()
        down_since = self._down_since.pop(peer, now)
        if connection.was_up:
            down_since = now
        if gone or now - down_since > GIVE_UP_S:
            self._owed.pop(peer, None)
            # No sooner, because forgetting a live agent and meeting it again leaks descriptors.
            if target := self._targets.pop(peer, None):
                self._mover.forget(target)
        elif peer in self._owed or peer in self._targets:
            self._down_since[peer] = down_since
            redial = partial(self._post, partial(self._redial, peer))
            self._loop.call_soon_threadsafe(self._loop.call_later, REDIAL_S, redial)

    def _redial(self, peer: Peer) -> None:
        if peer in self._down_since:
            self.connection(peer)
