"""One choice of a reply: its tokens so far, and the workers that hold its current attempt.

    unplaced --assign--> on `owner` [--> `target` adopts --> on the target, as the new owner]
        ^                     |                  |
        +------ release ------+------------------+

`release` is the only way out, and it ends the attempt, so whatever a worker still says is stale.
"""

import logging
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.protocol.messages import Cancel, Command, Job, Migrate, Output
from baton.protocol.tokens import count
from baton_router import features
from baton_router.fleet import Fingerprint, WorkerView
from baton_router.generation import Generation, Progress
from baton_router.records.record import RequestRecord

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class RemoteWorker:
    """One connection to a worker. If it connects again, that is a new RemoteWorker."""

    view: WorkerView
    send: Callable[[Command], None]
    sequences: dict["RoutedSequence", None] = field(default_factory=dict)  # in order of arrival
    lost: bool = False
    has_successor: bool = False
    on_next_update: list[Callable[[], None]] = field(default_factory=list)


class RoutedSequence:
    def __init__(
        self,
        router: str,
        number: int,
        generation: Generation,
        index: int,
        group: str,
        record: RequestRecord,
    ) -> None:
        self.number = number
        # It starts with the client's id so that one search finds the request in every log.
        self.id = f"{generation.request_id[:64]}/{router}-{number}"
        self.generation = generation
        self.index = index  # among the choices of all the request's prompts
        self.prompt, self.choice = divmod(index, generation.n)
        self.group = group
        self.record = record  # of its request
        progress = generation.progress or Progress()
        self.generated = array("i", (token for delta in progress.deltas for token in delta.tokens))
        self.inherited = len(self.generated)  # from another router
        self.prompt_len = count(generation.prompt)
        self.position = self.prompt_len + self.inherited
        self.scores_prompt = self.choice == 0 and generation.sampling.prompt_logprobs is not None
        self.fingerprint: Fingerprint | None = progress.fingerprint
        self.may_hand_off = True
        self.losses = 0  # of workers that it may have crashed
        self.excused = False  # it has outlived a worker that had not begun it: see `blame`

        self.attempt = 0
        self.owner: RemoteWorker | None = None
        self.target: RemoteWorker | None = None
        self.reached: set[RemoteWorker] = set()  # those of the two that it could have crashed
        self.decoding = False  # this attempt has given a token
        self.migrating = False  # the move to `target` is a Migrate, not a prefill's handoff
        self.adopted_at: int | None = None
        self.needs_adapter = frozenset(map(features.holding, filter(None, [generation.digest])))
        self.features: frozenset[str] = frozenset()  # that this attempt's job uses
        self.ends_early = False  # its job stops at the thinking budget: see `features`
        self._early: dict[int, Output] = {}

        self.page_depth = 0
        self.queued_at = self.started_at = self.first_token_at = self.last_token_at = 0.0
        self.moving_since = self.migrate_after = 0.0

    @property
    def tokens(self) -> bytes:
        return self.generation.prompt + self.generated.tobytes()

    @property
    def required_features(self) -> frozenset[str]:
        return features.required(self.generation.sampling, self.generated) | self.needs_adapter

    def log(self, message: str, level: int = logging.INFO) -> None:
        extra = {"request": self.generation.request_id}
        log.log(level, "request %s %s", self.id, message, extra=extra)

    def job(self, branch: int | None, max_model_len: int) -> Job:
        """For the workers that it has been assigned to."""
        assert self.owner
        generation = self.generation
        hints = {*generation.hints, branch or 0, self.prompt_len - 1 if generation.n > 1 else 0}
        scores = generation.sampling.prompt_logprobs if self.scores_prompt else None
        sampling = replace(generation.sampling, choice=self.choice, prompt_logprobs=scores)
        # A worker that joined after the request came may have a lower limit, and would refuse it.
        if self.position < max_model_len < self.prompt_len + sampling.max_tokens:
            sampling = replace(sampling, max_tokens=max_model_len - self.prompt_len)
        known = self.owner.view.features & (self.target or self.owner).view.features
        whole, sampling = sampling, features.fitted(sampling, self.generated, known)
        self.features = features.used(sampling) | self.needs_adapter
        self.ends_early = sampling.max_tokens < whole.max_tokens
        return Job(
            request=self.id,
            attempt=self.attempt,
            tokens=self.tokens,
            prompt_len=self.prompt_len,
            sampling=sampling,
            salt=generation.namespace,
            adapter=generation.digest,
            hints=tuple(sorted(hints - {0})),
            images=generation.images,
            group=self.group,
            claim=generation.claim,
        )

    def assign(self, owner: RemoteWorker, target: RemoteWorker | None, prefill_tokens: int) -> None:
        self.owner = owner
        self.record.workers[owner.view.id] = None
        owner.sequences[self] = None
        owner.view.add_pending(self.number, prefill=prefill_tokens, tokens=self.position)
        if target:
            self._aim_at(target)

    def migrate(self, target: RemoteWorker) -> None:
        assert self.owner and not self.target
        self._aim_at(target)
        self.migrating = True
        self.owner.send(Migrate(self.id, self.attempt, target.view.peer))

    def stay(self) -> None:
        """The migration is off."""
        self._leave(self.target)
        self.target, self.migrating = None, False

    def adopt(self, position: int) -> None:
        assert self.target
        self.target.view.release(self.number)
        self.adopted_at = position
        self._finish_move()

    def note_handoff(self, now: float) -> None:
        """It has reached the worker that decodes it."""
        record = self.record
        if self.index == 0 and (record.awaits_handoff or not record.first_token_at):
            record.handed_off_at, record.awaits_handoff = record.handed_off_at or now, False

    def is_held_by(self, worker: RemoteWorker, attempt: int) -> bool:
        return attempt == self.attempt and (worker is self.owner or worker is self.target)

    def order(self, output: Output) -> list[Output]:
        """Take an output of this attempt. Returns those that are now due, cut to their new part."""
        if output.position > self.position:
            self._early[output.position] = output
            return []
        due = [self._append(output)]
        while self._early and not due[-1].finish and min(self._early) <= self.position:
            due.append(self._append(self._early.pop(min(self._early))))
        if self.adopted_at is not None:
            self._finish_move()
        return due

    def blame(self, worker: RemoteWorker) -> None:
        """Count a lost worker against the sequence, if the sequence may have crashed it.

        One that never began it was most likely dead already. But a job can also crash a worker
        before it says that it began. So from then on the job goes only to workers that have just
        shown that they are alive, and those count.
        """
        if worker in self.reached:
            self.losses += 1
        else:
            self.excused = True

    def release(self, *, cancel: bool = True) -> None:
        for worker in (self.owner, self.target):
            if worker and cancel:
                worker.send(Cancel(self.id, self.attempt))
            self._leave(worker)
        self.attempt += 1
        self.owner = self.target = self.adopted_at = None
        self.decoding = self.migrating = False
        self._early.clear()

    def _append(self, output: Output) -> Output:
        if seen := self.position - output.position:
            output.tokens = output.tokens[seen:]
            output.logprobs = output.logprobs and output.logprobs[seen:]
        self.generated.extend(output.tokens)
        self.position += len(output.tokens)
        return output

    def _aim_at(self, target: RemoteWorker) -> None:
        self.target = target
        self.record.workers[target.view.id] = None
        target.sequences[self] = None
        target.view.add_pending(self.number, prefill=0, tokens=self.position)

    def _finish_move(self) -> None:
        # The owner matters until its last token is here: if it died first, that would be a gap.
        if self.adopted_at is not None and self.position >= self.adopted_at:
            self._leave(self.owner)
            self.owner, self.target, self.adopted_at = self.target, None, None
            self.migrating = False

    def _leave(self, worker: RemoteWorker | None) -> None:
        if worker:
            del worker.sequences[self]
            self.reached.discard(worker)
            worker.view.release(self.number)
