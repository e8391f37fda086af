"""Does a job's slow preparation off the engine's thread, and holds up no other job meanwhile."""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakValueDictionary

from baton.engine.grammar import Grammars
from baton.engine.logits_processor import LogitsProcessor, changes_logits
from baton.lanes import LaneFull, Lanes
from baton.protocol.messages import Job
from baton.protocol.tokens import count

# Threads, by the size above which work goes to them: characters of a grammar, and tokens.
COMPILING_THREADS = {0: 2, 2**14: 1}
BUILDING_THREADS = {0: 1, 2**14: 1}
WAITING_GRAMMARS = 256  # different ones, in each lane

# None where there was nothing to prepare.
Prepared = LogitsProcessor | LaneFull | None


class Preparer:
    """A worker's threads for this, which all its connections share."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._compiling = Lanes("grammars", COMPILING_THREADS, WAITING_GRAMMARS)
        self._building = Lanes("jobs", BUILDING_THREADS, 0)
        # Jobs with one grammar, and jobs of one request, take one place in a lane between them.
        # The first does the work that they share, and the others find it done.
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def prepare(self, job: Job, may_refuse: bool) -> LogitsProcessor:
        if (grammar := job.sampling.grammar) is not None:
            async with self._turns.setdefault(("grammar", grammar), asyncio.Lock()):
                if not self._grammars.has(grammar):
                    compile = partial(self._grammars.compile, grammar)
                    await self._compiling.of(len(grammar)).run(compile, may_refuse)
        lane = self._building.of(count(job.tokens) + len(job.sampling.logit_bias))
        async with self._turns.setdefault(("group", job.group or job.request), asyncio.Lock()):
            # This is quick beside the job's prefill, so the routers' queues are bound enough.
            return await lane.run(partial(LogitsProcessor, job, self._grammars), may_refuse=False)


class Intake:
    """The jobs that came over one connection and are being prepared."""

    def __init__(self, preparer: Preparer, tasks: asyncio.TaskGroup) -> None:
        self._preparer = preparer
        self._tasks = tasks
        self._pending: dict[Hashable, asyncio.Task[None]] = {}

    def take(
        self, key: Hashable, job: Job, may_refuse: bool, deliver: Callable[[Prepared], None]
    ) -> None:
        async def prepare() -> None:
            prepared: Prepared
            try:
                prepared = await self._preparer.prepare(job, may_refuse)
            except LaneFull as refusal:
                prepared = refusal
            del self._pending[key]
            deliver(prepared)

        if not changes_logits(job.sampling):
            deliver(None)
        elif key not in self._pending:
            self._pending[key] = self._tasks.create_task(prepare())

    def drop(self, key: Hashable) -> None:
        """A job that is still being prepared is never delivered."""
        if task := self._pending.pop(key, None):
            task.cancel()
