"""Does a job's slow preparation off the engine's thread, and holds up as little else as it can."""

import asyncio
from collections.abc import Callable, Hashable

from baton.engine.runner import Runner
from baton.protocol.messages import Cancel, Command, Generate, Job, Migrate


class Intake:
    """One router's commands stay in order for each request, for grammars, and for images."""

    def __init__(
        self, runner: Runner, tasks: asyncio.TaskGroup, obey: Callable[[Command, str | None], None]
    ) -> None:
        self._runner = runner
        self._tasks = tasks
        self._obey = obey
        self._last: dict[Hashable, asyncio.Task[None]] = {}

    def take(self, command: Command) -> None:
        lanes: list[Hashable] = []
        if isinstance(command, Generate):
            job = command.job
            needs = {"grammar": job.sampling.grammar is not None, "images": bool(job.images)}
            lanes = [kind for kind, needed in needs.items() if needed]
            if lanes:
                lanes.append((job.request, job.attempt))
        elif isinstance(command, Cancel | Migrate):
            key = command.request, command.attempt
            lanes = [key] if key in self._last else []
        if not lanes:
            self._obey(command, None)
            return
        before = [self._last[lane] for lane in lanes if lane in self._last]
        task = self._tasks.create_task(self._prepare(command, before, lanes))
        self._last |= dict.fromkeys(lanes, task)

    async def _prepare(
        self, command: Command, before: list[asyncio.Task[None]], lanes: list[Hashable]
    ) -> None:
        if before:
            await asyncio.wait(before)
        objection = None
        if isinstance(command, Generate):
            await compile_grammar(self._runner, command.job)
            if command.job.images:
                objection = await asyncio.to_thread(self._runner.images.prepare, command.job)
        self._obey(command, objection)
        for lane in lanes:
            if self._last[lane] is asyncio.current_task():
                del self._last[lane]


async def compile_grammar(runner: Runner, job: Job) -> None:
    if job.sampling.grammar is not None:
        await asyncio.to_thread(runner.grammars.compile, job.sampling.grammar)
