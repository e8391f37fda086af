"""The log of a background response: its events so far, and the tokens that they came from.

An event is written to the store before any client gets it. So whoever reads on from the store
continues just where a client left off. Only while the store cannot be written do the holder's own
clients get events first, because an outage of Redis must stop no stream.
"""

import asyncio
import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, Self

from msgspec import Struct, json, msgpack

from baton_router.api.blocks import Event
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode, named_event
from baton_router.api.stored.records import Records, unpack, unpacked_size
from baton_router.generation import Delta, Generation, Progress
from baton_router.stores.store import LEASE_S, StoreUnavailable, Verdict, Write

WRITE_S = 0.1  # the least time between two writes, which keeps Redis's load low however fast tokens
RENEW_S = LEASE_S / 3
ENDS = frozenset({"response.completed", "response.incomplete", "response.failed"})


class Entry(Struct, array_like=True):
    end: int  # the sequence number that follows its last event
    checksum: int  # of all events up to there
    deltas: list[Delta]
    events: bytes  # packed, as they are sent

    def events_after(self, number: int) -> bytes:
        events = unpack(self.events).split(b"\n\n")[:-1]
        wanted = events[max(len(events) - (self.end - number - 1), 0) :]
        return b"".join(event + b"\n\n" for event in wanted)


class Start(Struct):
    """The field `start`: what a router needs beside the tokens, to go on as the first one would."""

    generation: Generation
    fingerprint: frozenset[tuple[str, str]] | None
    cached_tokens: int


def read_entry(stored: bytes) -> Entry:
    return msgpack.decode(stored, type=Entry)


class EventLog:
    """One holder's copy. `add` takes events, `keep` writes them, and clients read `shown`."""

    def __init__(self, records: Records, key: str, holder: str, fields: dict[str, bytes]) -> None:
        self.key = key
        self.fields = fields
        self.shown: list[Entry] = []
        self.closed = False  # nothing more will be shown here
        self.ended = False  # the response's last event is shown
        self.farewell: ApiError | None = None  # for this router's clients, if it left the response
        self._records = records
        self._holder = holder
        self._entries: list[Entry] = []
        self._written: int | None = None  # how many entries the store has. None: not the record
        self._changed: set[str] = set()  # fields that the store lacks
        # Not yet in an entry.
        self._events: list[Event] = []
        self._deltas: list[Delta] = []
        self._start: Start | None = None
        self._abort: dict[str, Any] | None = None
        self._count = self._checksum = 0  # of the events that were added
        self._replays = 0  # how many more calls of `add` repeat what is in the log
        self._is_complete = self._is_leaving = False
        self._due, self._news = asyncio.Event(), asyncio.Event()

    @classmethod
    async def load(cls, records: Records, key: str, holder: str) -> Self | None:
        """A running record that `holder` has just taken, unless it was deleted since."""
        fields = await records.fields(key, "request", "response", "tenant", "start")
        log = cls(records, key, holder, fields)
        while entries := (await records.store.read(key, len(log._entries)))[1]:
            log._entries += map(read_entry, entries)
        if not (fields and log._entries):
            return None
        log.shown, log._written = log._entries.copy(), len(log._entries)
        log._replays = 1 + sum(len(entry.deltas) for entry in log._entries)
        return log

    async def resumed(self, fresh: Generation) -> tuple[Generation, Progress]:
        deltas = [delta for entry in self._entries for delta in entry.deltas]
        if not deltas:
            return fresh, Progress()
        start = msgpack.decode(await self._records.unpack(self.fields["start"]), type=Start)
        return start.generation, Progress(deltas, start.fingerprint, start.cached_tokens)

    def begin(self, start: Start) -> None:
        self._start = start

    def add(self, events: list[Event], delta: Delta | None = None) -> None:
        """First the events from before the run, and then those of each delta.

        A new holder adds the response from its beginning, and must arrive at the same events.
        """
        self._count += len(events)
        for event in events:
            said = f"{event['type']} {event.get('delta', '')}"
            self._checksum = zlib.crc32(said.encode(), self._checksum)
        if not self._replays:
            self._events += events
            self._deltas += [delta] if delta else []
            self._due.set()
            return
        self._replays -= 1
        last, has_ended = self._entries[-1], events and events[-1]["type"] in ENDS
        differs = (self._count, self._checksum) != (last.end, last.checksum)
        if has_ended or (differs and not self._replays):
            problem = "Its router was lost, and the next one reads its tokens differently."
            raise ApiError(None, problem, 500)

    def abort(self, status: str, error: dict[str, str] | None = None) -> None:
        """End the response with the items that are done, whatever made them."""
        self._abort = {"status": status, "error": error}
        self._due.set()

    def leave(self, farewell: ApiError | None = None) -> None:
        """Have `keep` offer the response to another router."""
        self._is_leaving, self.farewell = True, farewell
        self._due.set()

    async def news(self) -> None:
        await self._news.wait()

    async def keep(self) -> None:
        """Write what is added, until the response has ended or is another holder's."""
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_S):
                        await self._due.wait()
                self._due.clear()
                is_leaving, verdict = self._is_leaving, None
                with contextlib.suppress(StoreUnavailable):
                    verdict = await self.write()
                    if is_leaving:
                        await self._records.store.release(self.key, self._holder)
                if verdict == "fenced":
                    return
                self._show()
                if is_leaving or (self.ended and verdict in ("written", "full")):
                    return
                await asyncio.sleep(WRITE_S)
        finally:
            self.closed = True
            self._news.set()

    async def write(self) -> Verdict:
        await self._seal()
        if self._abort and not self._is_complete:
            await self._add_abort(self._abort)
            await self._seal()
        verdict = await self._send()
        if verdict == "missing":  # Redis has restarted
            self._written = None
            verdict = await self._send()
        return verdict

    async def _send(self) -> Verdict:
        after = self._written
        fields = {name: self.fields[name] for name in self._changed}
        entries = [msgpack.encode(entry) for entry in self._entries[after:]]
        sent = self.fields if after is None else fields
        write = Write(self.key, self._holder, sent, entries, after, self._is_complete)
        if (verdict := await self._records.store.write(write)) == "written":
            self._written, self._changed = len(self._entries), set()
        return verdict

    async def _seal(self) -> None:
        """Make one entry of what has been added. Tokens that gave no event yet wait for one."""
        if not self._events:
            return
        events, self._events, deltas, self._deltas = self._events, [], self._deltas, []
        end, checksum = events[-1]["sequence_number"] + 1, self._checksum
        self._is_complete = events[-1]["type"] in ENDS
        if start := self._start:
            self._start = None
            await self._set("start", msgpack.encode(start))
        if responses := [event["response"] for event in events if "response" in event]:
            await self._set("response", encode(responses[-1]))
        if self._is_complete:
            await self._set("start", b"")
        packed = await self._records.pack(b"".join(map(named_event, events)))
        self._entries.append(Entry(end, checksum, deltas, packed))

    async def _set(self, name: str, value: bytes) -> None:
        self.fields[name] = await self._records.pack(value)
        self._changed.add(name)

    async def _add_abort(self, outcome: dict[str, Any]) -> None:
        def response() -> Any:
            output = {"output": list(_finished_items(self._entries))}
            return json.decode(unpack(self.fields["response"])) | output | outcome

        size = sum(unpacked_size(entry.events) for entry in self._entries)
        # The SDKs know no event for a cancelled response.
        kind = "response.failed" if outcome["status"] == "failed" else "response.incomplete"
        event = {"type": kind, "sequence_number": self._entries[-1].end}
        self._events = [event | {"response": await self._records.work(size, response)}]

    def _show(self) -> None:
        self.shown += self._entries[len(self.shown) :]
        self.ended = self._is_complete
        news, self._news = self._news, asyncio.Event()
        news.set()


def _finished_items(entries: list[Entry]) -> Iterator[Any]:
    head = b"event: response.output_item.done\ndata: "
    for entry in entries:
        for event in unpack(entry.events).split(b"\n\n"):
            if event.startswith(head):
                yield json.decode(event.removeprefix(head))["item"]
