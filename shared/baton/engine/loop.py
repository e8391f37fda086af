"""The step loop: one step is planned and launched while the device runs the one before."""

import time
from collections.abc import Callable

from baton.engine.rates import StepRates
from baton.engine.runner import Launch, Runner
from baton.protocol.messages import PromptScored
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.sequence import Phase

POLL_S = 1e-4


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.rates = StepRates()
        self.busy_since: float | None = None  # when the step now awaited began
        self.overlap = overlap
        self._in_flight: Launch | None = None

    def step(self, attend: Callable[[float], None] = time.sleep) -> bool:
        """Take one turn; False if there was nothing to do.

        `attend(seconds)` is called whenever the host has time, and may wait that long. It may
        use the scheduler. Sampling is launched only after the step before is confirmed, so that
        penalties and grammars see every token. The device has the forward pass to run meanwhile.
        """
        step, previous = self.scheduler.plan(), self._in_flight
        if step is None and previous is None:
            self.busy_since = None
            return False
        self.busy_since = self.busy_since or time.monotonic()
        if step and step.chunks:
            attend(0)  # a handoff is offered before its prefill, not after
        launch = self._in_flight = self.runner.forward(step) if step else None
        if previous:
            self._confirm(previous, attend)
            if previous.step.chunks:
                attend(0)  # first tokens leave at once
        if launch:
            self.runner.sample(launch)
            if not self.overlap:
                self._in_flight = None
                self._confirm(launch, attend)
        return True

    def _confirm(self, launch: Launch, attend: Callable[[float], None]) -> None:
        while not launch.done():
            if launch.step.decodes:
                attend(POLL_S)
            else:  # a first token waits for it, and a timer may be late by a millisecond
                attend(0)
                time.sleep(0)
        step, now = launch.step, time.monotonic()
        seconds, self.busy_since = now - (self.busy_since or now), now
        results = launch.draw.read() if launch.draw else []
        if step.decodes and not step.chunks:  # placement wants the time for one token of each row
            seconds *= len(results) / sum([len(result.tokens) for result in results])
        self.rates.add(step.prefill_tokens, len(step.decodes), seconds)

        for chunk, scores in launch.prompt_scores:
            sequence = chunk.sequence
            logprobs = sequence.processor.prompt_logprobs
            logprobs[chunk.start :] = [each for part in scores for each in part.read()]
            if chunk.end == len(sequence.tokens) and sequence.phase is not Phase.ENDED:
                scored = PromptScored(*sequence.key, logprobs)
                self.scheduler.outbox.append((sequence.router, scored))
        self.scheduler.confirm(step, results)
