"""The engine's loop around the production scheduler, with a profile in place of the device.

Nearly all steps only decode, and change nothing but lengths. So a run of them is one event: the
scheduler plans the first and confirms the last. News from outside cuts the run short.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.rates import fit_steps
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.step import Sampled, Step
from baton_loadtest.simulator.events import Clock
from baton_loadtest.simulator.profile import Work
from baton_loadtest.simulator.timing import Timing, chunk_work

TOKEN = 1  # of every reply
MAX_RUN = 64  # steps; at most a page's tokens, so that a run needs one new page at most
_SAMPLED = Sampled([TOKEN])
_PACKED = pack([TOKEN])


@dataclass(eq=False, slots=True)
class Launch:
    step: Step
    work: Work
    start: float
    step_s: float
    steps: int = 1

    @property
    def end(self) -> float:
        return self.start + self.steps * self.step_s


class SimulatedEngine:
    def __init__(
        self,
        scheduler: Scheduler,
        timing: Timing,
        clock: Clock,
        overlap: bool,
        attend: Callable[[Launch | None], None],
    ) -> None:
        """`attend` gets each launch once it is confirmed, and None after planning."""
        self.rates = fit_steps(
            lambda tokens: timing.step_s(chunk_work(0, tokens)), scheduler.max_prefill_tokens
        )
        self.prefill_s = 0.0  # spent on steps with chunks
        self._scheduler = scheduler
        self._timing = timing
        self._clock = clock
        self._overlap = overlap
        self._attend = attend
        self._launches: deque[Launch] = deque()
        self._turn_due = False

    def wake(self) -> None:
        """The scheduler has news."""
        if self._launches:
            launch = self._launches[0]
            if launch.steps > 1:
                # The step under way ends, and so does the one that is already launched behind it.
                begun = math.floor((self._clock.now - launch.start) / launch.step_s) + 1
                if (steps := max(begun, 1) + self._overlap) < launch.steps:
                    launch.steps = steps
                    self._clock.at(launch.end, self._finish, launch)
        elif not self._turn_due:
            self._turn_due = True
            self._clock.at(self._clock.now, self._turn, True)

    def _turn(self, was_idle: bool) -> None:
        launches, self._turn_due = self._launches, False
        while not launches or (self._overlap and len(launches) == 1 and launches[0].step.chunks):
            if not (step := self._scheduler.plan()):
                break
            work = Work.of(step)
            start = launches[0].end if launches else self._clock.now
            if was_idle and not launches:
                start += self._timing.launch_s(work)
            launch = Launch(step, work, start, self._timing.step_s(work))
            if not launches and work.rows and not work.chunks and not step.pins:
                self._stretch(launch)
            launches.append(launch)
            self._clock.at(launch.end, self._finish, launch)
        self._attend(None)

    def _stretch(self, launch: Launch) -> None:
        """Make a decode step stand for all until a reply ends or memory runs out."""
        decodes, memory = launch.step.decodes, self._scheduler.memory
        last = [s.job.prompt_len + s.job.sampling.max_tokens - at for s, at, *_ in decodes]
        steps = min(min(last) - 1, MAX_RUN)
        size = memory.layout.page_tokens
        rooms = [
            (len(s.holding.pages) * size - at, s.holding) for s, at, *_ in decodes if s.holding
        ]
        short = [holding for room, holding in rooms if room < steps]
        if len(short) > memory.pages.available:
            steps = min(room for room, _ in rooms)
        else:
            for holding in short:
                memory.grow(holding)
        launch.steps, work = steps, launch.work
        launch.step_s = self._timing.decode_s(work.rows, work.context + work.rows * (steps - 1) / 2)

    def _finish(self, launch: Launch) -> None:
        if not self._launches or self._launches[0] is not launch:
            return  # it was cut short, and has ended already
        self._launches.popleft()
        step, work = launch.step, launch.work
        if skipped := launch.steps - 1:
            tokens = _PACKED * skipped
            for sequence in step.sequences():
                sequence.tokens.frombytes(tokens)
                sequence.launched += skipped
                sequence.computed += skipped
                sequence.settled += skipped
        self.rates.add(work.tokens, work.rows, launch.step_s)
        if work.chunks:
            self.prefill_s += launch.step_s
        self._scheduler.confirm(step, [_SAMPLED] * (work.rows + work.chunks))
        self._turn_due = True
        self._attend(launch)
        self._turn(was_idle=bool(work.chunks))
