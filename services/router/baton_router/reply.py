"""The queue between the workers' tokens and one client."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from baton.protocol.messages import Logprobs, Output
from baton_router.fleet import Fingerprint
from baton_router.generation import Delta, GenerationError, Progress
from baton_router.sequence import RoutedSequence
from baton_router.turns import Turns

# Beyond what the client's socket buffers. Over it, the sequence gives up its worker for a while.
MAX_UNREAD_TOKENS = 4096
MAX_DELTA_TOKENS = 256  # other streams wait while a delta becomes text
ERROR_OUTCOMES = {400: "invalid", 429: "shed", 503: "unavailable"}


class ReplyQueue:
    """A `Reply`. It calls `end` for an unwanted sequence, and `resume` for a paused one."""

    def __init__(
        self,
        sequences: list[RoutedSequence],
        end: Callable[[RoutedSequence], None],
        resume: Callable[[RoutedSequence], None],
        closed: Callable[[str], None],
    ) -> None:
        self.decode_id = ""
        self.prefill_id: str | None = None
        progress = sequences[0].generation.progress or Progress()
        self.cached_tokens = progress.cached_tokens
        self.prompt_logprobs: dict[int, list[Logprobs]] = {}
        self.turns = Turns(sequences)
        self._begun: set[int] = set()  # the prompts that `cached_tokens` counts
        # By prompt: what its other choices give while the first has yet to score it.
        self._early: dict[int, list[Delta]] = {
            sequence.prompt: [] for sequence in sequences if sequence.scores_prompt
        }
        self._first = sequences[0]
        self._running = {sequence.index: sequence for sequence in sequences}
        self._paused: list[RoutedSequence] = []
        self._end, self._resume = end, resume
        self._closed: Callable[[str], None] | None = closed
        self._inherited = deque(progress.deltas)
        self._deltas: deque[Delta] = deque()
        self._unread = 0
        self._error: GenerationError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self._first.fingerprint

    def begin(self, sequence: RoutedSequence, cached_tokens: int) -> bool:
        """A prefill has begun. Says whether it is the one that counts for its prompt."""
        record = sequence.record
        if sequence is self._first:
            record.started_at = record.started_at or sequence.started_at
        if sequence.choice or sequence.inherited or sequence.prompt in self._begun:
            return False
        self._begun.add(sequence.prompt)
        self.cached_tokens += cached_tokens
        record.cached_tokens += cached_tokens
        return True

    def put(self, sequence: RoutedSequence, output: Output) -> None:
        delta = Delta(sequence.index, output.tokens, output.logprobs, output.finish)
        if sequence is self._first and not (record := sequence.record).first_token_at:
            record.first_token_at = sequence.last_token_at
            record.started_at = record.started_at or record.first_token_at
            record.awaits_handoff = bool(sequence.target) and not (
                output.finish or record.handed_off_at
            )
        if output.finish:
            del self._running[sequence.index]
        if sequence.choice and sequence.prompt in self._early:
            self._early[sequence.prompt].append(delta)
            return
        for each in (*self._early.pop(sequence.prompt, ()), delta):
            self._append(each)
        self._wake()

    @property
    def overflows(self) -> bool:
        return self._unread > MAX_UNREAD_TOKENS

    def pause(self, sequence: RoutedSequence) -> None:
        self._paused.append(sequence)

    def fail(self, error: GenerationError) -> None:
        """End every choice. The reader gets the error after the tokens that came before it."""
        self._error = error
        self._end_all()

    async def first_token(self) -> None:
        """Wait for choice 0, which alone reports the cached tokens and scores the prompt."""
        while 0 in self._running and not self._first.generated:
            await self._wait()
        if self._error:
            raise self._error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._inherited:
            return self._inherited.popleft()
        while not self._deltas:
            while self._paused:
                if (sequence := self._paused.pop()).index in self._running:
                    self._resume(sequence)
            if not self._running:
                raise self._error or StopAsyncIteration
            await self._wait()
        delta = self._deltas.popleft()
        self._unread -= len(delta.tokens)
        return delta

    def stop(self, choice: int) -> None:
        if sequence := self._running.pop(choice, None):
            self._end(sequence)
        self._deltas = deque(delta for delta in self._deltas if delta.choice != choice)
        self._unread = sum(len(delta.tokens) for delta in self._deltas)
        self._wake()

    def close(self) -> None:
        if closed := self._closed:
            self._closed = None
            if self._error:
                closed(ERROR_OUTCOMES.get(self._error.status, "failed"))
            else:
                closed("cancelled" if self._running else "completed")
            self._end_all()
            self._deltas.clear()
            self._error = None  # its traceback refers back to this queue

    def _append(self, delta: Delta) -> None:
        last = self._deltas[-1] if self._deltas else None
        if last and last.choice == delta.choice and len(last.tokens) < MAX_DELTA_TOKENS:
            # A reader that lags gets fewer, longer deltas, which is how it catches up.
            last.tokens += delta.tokens
            last.finish = delta.finish
            if delta.logprobs:
                last.logprobs = (last.logprobs or []) + delta.logprobs
        else:
            self._deltas.append(delta)
        self._unread += len(delta.tokens)

    def _end_all(self) -> None:
        while self._running:
            self._end(self._running.popitem()[1])
        self._wake()

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
