"""Workers on real sockets that say only what a test tells them to, and a router's fleet side."""

import asyncio
import contextlib

from msgspec.structs import replace

from baton.protocol.connection import Connection
from baton.protocol.messages import (
    HEARTBEAT_S,
    Claim,
    Command,
    Generate,
    Hello,
    Load,
    Output,
    Ping,
    PoolCount,
    Refusal,
    Sampling,
    Started,
    Update,
    Welcome,
    WorkerInfo,
)
from baton.protocol.tokens import count, pack
from baton_router.dispatch import Dispatcher
from baton_router.generation import Generation
from baton_router.membership import Membership
from baton_router.models import Models
from baton_router.options import RouterOptions

PATIENCE_S = 15


def info(name, role=None, **fields):
    """A worker with Qwen3.5-4B's sizes. A name that starts with `p` is a prefill worker's."""
    default = WorkerInfo(
        id=name,
        role=role or ("prefill" if name.startswith("p") else "decode"),
        pid=1,
        address=f"{name}:1",
        fingerprint={"revision": "a", "dtype": "bfloat16"},
        max_model_len=131072,
        max_num_seqs=256,
        page_tokens=64,
        page_bytes=2 << 20,
        slot_bytes=49 << 20,
        prefix_caching=True,
        can_hand_off=True,
    )
    return replace(default, **fields)


def load(**fields):
    """An idle worker with an H100's rates."""
    default = Load(
        running=0,
        waiting=0,
        queued_tokens=0,
        pages=PoolCount(16000, 16000, 0, 0),
        slots=PoolCount(512, 512, 0, 0),
        prefilled_tokens=0,
        received_bytes=0,
        accepted_jobs=0,
        preemptions=0,
        prefill_tokens_per_s=70_000,
        decode_step_s=0.004,
        link_bytes_per_s=100e9,
    )
    return replace(default, **fields)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.005)


class ScriptedWorker:
    def __init__(self, name, cache=(), token="", **fields):
        self.info = info(name, **fields)
        self.load = load()
        self.cache = list(cache)
        self.token = token
        self.commands = asyncio.Queue()
        self.loaded = asyncio.Event()
        self.loaded.set()
        self.frozen = False
        self.restores_jobs = True
        self.hellos = 0
        self.connections = []

    async def listen(self, port=0):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", port)
        self.port = self.server.sockets[0].getsockname()[1]
        self.info = replace(self.info, address=f"127.0.0.1:{self.port}")
        return self

    def die(self):
        self.server.close()
        for connection in self.connections:
            connection.abort()

    def say(self, *items, cache=(), adapters=None, **load_fields):
        self.load = replace(self.load, **load_fields)
        outputs = [item for item in items if isinstance(item, Output)]
        notices = [item for item in items if not isinstance(item, Output)]
        for connection in self.connections:
            connection.send(Update(self.load, list(cache), notices, outputs, adapters))

    def emit(self, job, offset, tokens, finish=None):
        """Send the reply's tokens from number `offset` on."""
        self.say(Output(job.request, job.attempt, job.prompt_len + offset, tokens, None, finish))

    async def expect(self, kind):
        command = await asyncio.wait_for(self.commands.get(), PATIENCE_S)
        assert isinstance(command, kind), command
        return command

    async def begin(self, token, cached=0):
        """Take the next job and give its first token."""
        job = (await self.expect(Generate)).job
        started = Started(job.request, job.attempt, cached)
        self.say(started, Output(job.request, job.attempt, count(job.tokens), [token]))
        return job

    async def hears_nothing(self, seconds=0.15):
        await asyncio.sleep(seconds)
        return self.commands.empty()

    async def _serve(self, reader, writer):
        connection = Connection(reader, writer)
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            hello = await connection.receive(Hello)
            self.hellos += 1
            if hello.token != self.token:
                return connection.send(Refusal("the fleet token is wrong"))
            await self.loaded.wait()
            connection.send(Welcome(self.info, self.restores_jobs))
            connection.send(Update(self.load, self.cache))
            self.connections.append(connection)
            heartbeat = asyncio.create_task(self._beat(connection))
            try:
                while True:
                    command = await connection.receive(Command)
                    if not isinstance(command, Ping):
                        self.commands.put_nowait(command)
            finally:
                heartbeat.cancel()
                self.connections.remove(connection)

    async def _beat(self, connection):
        while True:
            await asyncio.sleep(HEARTBEAT_S / 5)
            if not self.frozen:
                connection.send(Update(self.load))


class Router(Dispatcher):
    """One model of a router. `models` is set once they all exist."""

    def ask(
        self,
        prompt=(1, 2, 3),
        n=1,
        salt="",
        hints=(),
        claim=None,
        record=None,
        adapter=None,
        **sampling,
    ):
        sampling = Sampling(**{"max_tokens": 100, **sampling})
        generation = Generation(
            "request",
            pack(prompt),
            sampling,
            n,
            salt,
            hints,
            claim=claim or Claim(),
            adapter=adapter,
        )
        return asyncio.ensure_future(self.start(generation, record=record))

    def metric(self, name, **labels):
        return self.models.registry.get_sample_value(f"baton_{name}", labels)

    def is_clean(self):
        views = self.fleet.workers.values()
        return (
            not self.requests.live
            and not self.requests.queued
            and not any(worker.sequences for worker in self.workers.values())
            and self.fleet.promised.size() == (0, 0)
            and all(view.sequences == view.load.running + view.load.waiting for view in views)
        )


@contextlib.asynccontextmanager
async def routing(*workers, wait=True, **options):
    """Yields a router and its workers, which may be given by name. It must end clean."""
    workers = [ScriptedWorker(each) if isinstance(each, str) else each for each in workers]
    for worker in workers:
        await worker.listen()
    addresses = tuple(worker.info.address for worker in workers)
    router = Router(RouterOptions(**{"workers": addresses, **options}))
    router.models = Models([router])
    links = asyncio.create_task(Membership(router.models).run())
    try:
        if wait:
            await until(lambda: len(router.workers) == len(workers))
            # Ties go to the first worker that joined, so put them in order of their names.
            for group in router.fleet.groups.values():
                group.decode = dict(sorted(group.decode.items()))
                group.prefill = dict(sorted(group.prefill.items()))
        yield router, *workers
        assert router.is_clean()
    finally:
        links.cancel()
        await asyncio.wait([links])
        for worker in workers:
            worker.die()
        await asyncio.sleep(0.01)


async def read(reply):
    """The tokens of a reply with one choice."""
    with contextlib.closing(reply):
        async with asyncio.timeout(PATIENCE_S):
            return [token async for delta in reply for token in delta.tokens]
