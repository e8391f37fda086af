"""The engine's loop around the production scheduler, with a profile in place of the device.

Nearly all steps only decode, and change nothing but lengths. So a run of them is one event: the
scheduler plans the first and confirms the last. News from outside cuts the run short. All steps
of a run have the drafts of its first, and the drafting policy learns from its last.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from baton.engine.rates import fit_steps
from baton.protocol.tokens import pack
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.step import Sampled, Step
from baton_loadtest.simulator.events import Clock
from baton_loadtest.simulator.profile import Work
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.timing import chunk_work

TOKEN = 1  # of every reply
MAX_RUN = 64  # tokens of a row; at most a page's, so that a run needs one new page at most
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
        setup: Setup,
        clock: Clock,
        attend: Callable[[Launch | None], None],
    ) -> None:
        """`attend` gets each launch once it is confirmed, and None after planning."""
        timing = setup.timing
        self.rates = fit_steps(
            lambda tokens: timing.step_s(chunk_work(0, tokens)), scheduler.max_prefill_tokens
        )
        self.prefill_s = 0.0  # spent on steps with chunks
        self._scheduler = scheduler
        self._timing = timing
        self._clock = clock
        self._overlap = setup.profile.overlap
        self._draft_chance = setup.draft_chance
        self._random = np.random.default_rng(0)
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
        width = self._scheduler.row_tokens
        steps = max(min(min(last) - 1, MAX_RUN) // width, 1)
        if steps == 1:
            return
        size = memory.layout.page_tokens
        rooms = [
            (len(s.holding.pages) * size - at, s.holding) for s, at, *_ in decodes if s.holding
        ]
        short = [holding for room, holding in rooms if room < steps * width]
        if len(short) > memory.pages.available:
            steps = max(min(room for room, _ in rooms) // width, 1)
        else:
            for holding in short:
                memory.grow(holding)
        launch.steps, work = steps, launch.work
        context = work.context + (work.rows + work.drafts * self._draft_chance) * (steps - 1) / 2
        launch.step_s = self._timing.decode_s(work.rows, context, work.drafts)

    def _finish(self, launch: Launch) -> None:
        if not self._launches or self._launches[0] is not launch:
            return  # it was cut short, and has ended already
        self._launches.popleft()
        step, work = launch.step, launch.work
        earlier, results = [launch.steps - 1] * work.rows, [_SAMPLED] * work.rows
        seconds = launch.step_s
        if work.drafts:
            # A row gains tokens up to its first wrong draft.
            reach = self._random.geometric(1 - self._draft_chance, (launch.steps, work.rows))
            gained = np.minimum(reach, [1 + decode.drafts.length for decode in step.decodes])
            earlier = gained[:-1].sum(0).tolist()
            results = [Sampled([TOKEN] * tokens) for tokens in gained[-1].tolist()]
            seconds /= 1 if work.chunks else float(gained.mean())  # as a real engine reports it
        if launch.steps > 1:
            for sequence, tokens in zip(step.sequences(), earlier, strict=True):
                sequence.tokens.frombytes(_PACKED * tokens)
                sequence.launched += tokens
                sequence.computed += tokens
                sequence.settled += tokens
        self.rates.add(work.tokens, work.rows, seconds)
        if work.chunks:
            self.prefill_s += launch.step_s
        self._scheduler.confirm(step, results + [_SAMPLED] * work.chunks)
        self._turn_due = True
        self._attend(launch)
        self._turn(was_idle=bool(work.chunks))
