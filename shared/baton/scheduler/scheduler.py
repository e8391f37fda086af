"""Continuous batching: admit, plan a step, confirm its results. It has no clock and no device.

Memory goes back only when no step in flight touches it. That one rule is what lets the receiver
of a handoff give free memory to NIXL, which knows nothing of CUDA streams.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from baton.cache.memory import Holding, Memory
from baton.cache.tiers import Tiers
from baton.cache.tree import Match
from baton.protocol.messages import Failed, Notice, Output, Started
from baton.scheduler.adapters import AdapterPlaces
from baton.scheduler.admission import Admission
from baton.scheduler.budget import Budget
from baton.scheduler.drafting import Drafting
from baton.scheduler.fairness import Fairness
from baton.scheduler.fetching import Fetching
from baton.scheduler.marks import choose_marks
from baton.scheduler.prefill import mark_branch
from baton.scheduler.sequence import Phase, Sequence
from baton.scheduler.shares import Shares
from baton.scheduler.step import JOURNAL_STEPS, Decode, Drafts, Sampled, Settle, Step

LOOKAHEAD = 64  # waiting sequences that a starting one compares itself with


class Scheduler:
    def __init__(
        self,
        memory: Memory,
        max_sequences: int,
        max_prefill_tokens: int,
        drafting: Drafting | None = None,
        adapter_places: int = 0,
    ) -> None:
        self.memory = memory
        self.tiers: Tiers | None = None
        self.drafting = drafting
        self.row_tokens = 1 + (drafting.most if drafting else 0)  # the most in a decode row
        self.max_prefill_tokens = max_prefill_tokens
        self.sequences: dict[tuple[str, int], Sequence] = {}  # all that have not ended
        self.waiting: list[Sequence] = []
        self.seated: list[Sequence] = []  # all that hold memory, oldest first
        self.outbox: list[tuple[str, Output | Notice]] = []  # with the router that each is for
        self.encoded: set[bytes] = set()  # digests of the images that a step may use
        self.shares = Shares(memory, max_sequences)
        self._fairness = Fairness(memory, max_sequences, self.seated, max_prefill_tokens)
        self._budget = Budget(memory, self._fairness, max_prefill_tokens)
        self.adapters = AdapterPlaces(adapter_places)
        self.prefilled_tokens = 0
        self.preemptions = 0
        self._seats = list(range(max_sequences, 0, -1))
        self._next = Step()
        self._keeps_slots = memory.caching and bool(memory.layout.slot)
        self._settling: set[int] = set()
        self._full = False  # the last admission stopped for want of a seat or of memory
        self._overtaken = False  # and since then an arrival has been given room
        self._held_back: set[str] = set()  # groups that it found to have their share
        self._hurries = False  # somebody waits for room that the next step's end will free
        self._offered: list[Sequence] = []  # prefilled elsewhere, and waiting for room here
        self._refused: Sequence | None = None  # the one of them that is next, if it found none

    # What the worker asks of it.

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self.waiting.append(sequence)
        self._fairness.meet(sequence)
        if not sequence.scores_prompt:
            salt, prefix = sequence.job.salt, sequence.packed(-1)
            stored, _ = self.tiers.look(salt, prefix) if self.tiers else (0, 0)
            sequence.found = max(self.memory.tree.match(salt, prefix).resume, stored)
        for other in self.seated if self._keeps_slots else ():
            if other.launched < other.prefill_end and other.prefilling:
                mark_branch(other, sequence)

    def end(self, sequence: Sequence) -> None:
        """Stop a sequence in any phase. The cache keeps what it has computed."""
        if sequence.phase is Phase.ENDED:
            return
        if sequence.phase is Phase.WAITING:
            self.waiting.remove(sequence)
        del self.sequences[sequence.key]
        sequence.phase = Phase.ENDED
        self._vacate_if_idle(sequence)

    def fail(self, sequence: Sequence, reason: str, bad_request: bool = False) -> None:
        if sequence.phase is not Phase.ENDED:
            self.outbox.append((sequence.router, Failed(*sequence.key, reason, bad_request)))
        self.end(sequence)

    def in_turn(self, offered: list[Sequence]) -> Iterator[Sequence]:
        """The order in which to `reserve` for all prefilled sequences that wait to come here."""
        self._offered, self._refused = offered, None
        for sequence in offered:
            self._fairness.meet(sequence)
        return self._fairness.in_turn(offered)

    def reserve(self, sequence: Sequence, tokens: int, shared: list[int]) -> bool:
        """Seat a sequence that a peer will fill. `activate` or `unseat` must follow.

        Its adapter must be one that `adapters` allows.
        """
        self._fairness.meet(sequence)
        if self._yields(sequence):
            return False
        if not self._seats or not (
            holding := self.memory.allocate(tokens, shared, self._spare_pages())
        ):
            if sequence in self._offered:  # a migration or a prefix takes nobody's place
                self._refused = sequence
                self._displace_for(sequence)
            return False
        self.sequences[sequence.key] = sequence
        self._overtaken, self._refused = self._full, None
        self._fairness.passes(sequence, self._pending())
        self._seat(sequence, holding, Phase.ARRIVING)
        return True

    def _yields(self, arrival: Sequence) -> bool:
        """Among equals a preempted sequence comes first, and others take turns with arrivals."""
        ready = (each for each in self.waiting if each.job.group not in self._held_back)
        ready = (each for each in ready if self.adapters.allows(each.job.adapter))
        first = next(self._fairness.in_turn(ready), None)
        if first is None or self._fairness.outranks(arrival, first):
            return False
        is_due = self._overtaken or self._fairness.outranks(first, arrival)
        return first.started or (self._full and is_due)

    def activate(self, sequence: Sequence) -> None:
        """Run an arrived sequence. All its tokens but the newest are in its pages and slot."""
        sequence.launched = sequence.computed = sequence.prefill_end = len(sequence.tokens) - 1
        sequence.settled = sequence.computed
        sequence.phase, sequence.started = Phase.RUNNING, True

    def unseat(self, sequence: Sequence) -> Holding:
        """Take back a sequence's seat, and make the caller the owner of its memory."""
        holding, sequence.holding = sequence.holding, None
        assert holding
        self.seated.remove(sequence)
        self._seats.append(sequence.seat)
        self.adapters.give_back(sequence.job.adapter)
        return holding

    def settle(self, sequence: Sequence) -> None:
        """Have the next step bring the slot of a sequence that is not running up to date."""
        assert sequence.holding
        journaled = sequence.computed - sequence.settled
        if journaled > 0 and (slot := sequence.holding.slot):
            self._next.settles.append(Settle(sequence.seat, slot, journaled))
            self._next.pins.append(self.memory.pin(slot=slot))
            self._settling.add(slot)
            sequence.settled = sequence.computed

    def is_settled(self, slot: int) -> bool:
        return slot not in self._settling

    def restore(self, salt: str, tokens: bytes, then: Callable[[], None]) -> None:
        """Call `then` once the device has what the tiers can give it of `tokens`."""
        if self.tiers:
            self.tiers.restore(salt, tokens, self._spare_pages, then)
        else:
            then()

    def forget_prefixes(self, done: Callable[[bool], None]) -> None:
        """In every tier. Sequences keep their memory, and go on filing checkpoints."""
        for checkpoint in self.memory.tree.deepest_first():
            self.memory.tree.evict(checkpoint)
        if self.tiers:
            self.tiers.clear(done)
        else:
            done(True)

    def queued_tokens(self) -> int:
        queued = sum(len(sequence.tokens) - sequence.found for sequence in self.waiting)
        behind = [each for each in self.seated if each.computed < each.prefill_end]
        return queued + sum(s.prefill_end - s.computed for s in behind if s.prefilling)

    # Planning.

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to run yet. Steps are confirmed in order."""
        if self.tiers:
            self.tiers.advance()
        if self._budget.is_blocked:
            return None
        if victim := self.shares.outgrown(self.seated):
            self._preempt(victim)
        self._hurries = False
        self.adapters.begin_round()
        self._admit()  # first, so that a sequence that must give way runs no further step
        decodes = self._plan_decodes()
        step, self._next = self._next, Step()
        step.decodes = decodes
        if prefilling := [each for each in self.seated if each.prefilling]:
            self._budget.spend(step, prefilling, self.encoded, self._hurries)
        return step if step.decodes or step.chunks or step.settles else None

    def _plan_decodes(self) -> list[Decode]:
        decodes, preemptions = [], self.preemptions
        page_tokens = self.memory.layout.page_tokens
        for sequence in list(self.seated):
            position, job = sequence.launched, sequence.job
            if sequence.phase is not Phase.RUNNING or position < sequence.prefill_end:
                continue
            if sequence.leaves or position + 1 - job.prompt_len >= job.sampling.max_tokens:
                continue  # its last token here is in flight
            assert sequence.holding
            if position == len(sequence.holding.pages) * page_tokens and not self._grow(sequence):
                continue
            unsure = position - 1 > sequence.computed >= sequence.prefill_end
            decodes.append(Decode(sequence, position, position - sequence.settled, unsure))
        if self.preemptions > preemptions:  # perhaps of one that had its row already
            decodes = [each for each in decodes if each.sequence.phase is Phase.RUNNING]
        if self.drafting and decodes:
            decodes = list(map(self._with_drafts, decodes, self.drafting.choose(decodes)))
        return list(map(self._launch, decodes))

    def _with_drafts(self, decode: Decode, drafts: Drafts) -> Decode:
        """As many as there are pages for. No sequence is preempted for a guess."""
        sequence, position, journaled, unsure, _ = decode
        assert sequence.holding
        room = len(sequence.holding.pages) * self.memory.layout.page_tokens - position - 1
        if drafts.length > room and not self.memory.grow(sequence.holding):
            drafts = drafts.first(room)
        return Decode(sequence, position, journaled, unsure, drafts)

    def _launch(self, decode: Decode) -> Decode:
        """A journal that may have no room for the row is folded into its slot first."""
        sequence, position, journaled, unsure, drafts = decode
        assert sequence.holding
        sequence.launched += 1 + drafts.length
        if journaled + drafts.length < JOURNAL_STEPS:
            return decode
        if slot := sequence.holding.slot:
            self._next.settles.append(Settle(sequence.seat, slot, journaled, unsure))
        sequence.settled = position
        return Decode(sequence, position, 0, unsure, drafts)

    def _grow(self, sequence: Sequence) -> bool:
        """Find one more page, preempting a sequence for it if need be."""
        while sequence.phase is Phase.RUNNING:
            assert sequence.holding
            if self.memory.grow(sequence.holding):
                return True
            if self.tiers and self.tiers.unpin():
                continue
            if self._room_is_coming():
                break
            self._preempt(self._fairness.least_deserving())
        return False

    def _preempt(self, victim: Sequence) -> None:
        victim.phase, victim.preempted_at = Phase.WAITING, len(victim.tokens)
        self.waiting.insert(0, victim)
        self.preemptions += 1
        self._vacate_if_idle(victim)

    def _room_is_coming(self) -> bool:
        """Whether memory comes back with the step in flight."""
        return any(each.phase in (Phase.WAITING, Phase.ENDED) for each in self.seated)

    def _displace_for(self, sequence: Sequence) -> bool:
        """Preempt one that should give way to it. Says whether the room is free already."""
        if not (victim := self._fairness.displaced_by(sequence)):
            return False
        self._hurries = True
        if self.tiers and self.tiers.unpin():
            return True
        if self._room_is_coming():
            return False
        self._preempt(victim)
        return victim.holding is None

    def _pending(self) -> Iterator[Sequence]:
        yield from chain(self.waiting, (each for each in self.seated if each.prefilling))
        yield from (each for each in self._offered if each.phase is Phase.WAITING)

    def _admit(self) -> None:
        self._full = False
        self._held_back.clear()
        if not self.waiting:
            return
        most = self.max_prefill_tokens
        fetching = Fetching(self.tiers, self._spare_pages) if self.tiers else None
        admission = Admission(
            self.memory,
            self.shares,
            self.adapters,
            self._fairness,
            self.seated,
            most,
            self.encoded,
            fetching,
        )
        self._held_back = admission.held_back
        for sequence, match in admission.candidates(self.waiting, self._seats):
            if self._refused and self.seated and self._fairness.outranks(self._refused, sequence):
                return  # or it would take back the room that was freed for the arrival
            if not self._start(sequence, match):
                self._full = True
                if self._displace_for(sequence):
                    self._admit()
                return
            self._overtaken = False
        self._full = admission.lacks_seat

    def _start(self, sequence: Sequence, match: Match) -> bool:
        if not self._seats:
            return False
        length = len(sequence.tokens)
        allocated = self.memory.resume(match, length, self._spare_pages())
        is_stuck = allocated is None and not self.seated and not self._settling
        if is_stuck and not (self.tiers and self.tiers.holds_memory):
            # It fits only in the room that the page it would copy takes up.
            match = Match()
            allocated = self.memory.resume(match, length)
        if allocated is None:
            return False
        holding, sequence.resumes_from = allocated
        self._fairness.passes(sequence, self._pending())
        self.memory.tree.credit(match, sequence.job.hints)
        if self.tiers and match.resume:
            self.tiers.credit(sequence.job.salt, sequence.packed(-1), match, sequence.job.hints)
        sequence.fetches = 0
        self.waiting.remove(sequence)
        self._seat(sequence, holding, Phase.RUNNING)
        sequence.prefill_end = sequence.settled = length
        sequence.launched = sequence.computed = sequence.marked = match.resume
        if self._keeps_slots:
            job = sequence.job
            sequence.marks = choose_marks(length, match, job.hints, forks=bool(job.group))
            for other in self.waiting[:LOOKAHEAD]:
                mark_branch(sequence, other)
        if not sequence.started:
            sequence.started = True
            self.outbox.append((sequence.router, Started(*sequence.key, match.resume)))
        return True

    def _seat(self, sequence: Sequence, holding: Holding, phase: Phase) -> None:
        sequence.holding, sequence.phase, sequence.seat = holding, phase, self._seats.pop()
        sequence.adapter_place = self.adapters.take(sequence.job.adapter)
        self.seated.append(sequence)

    def _spare_pages(self) -> int:
        """A page for each sequence that will grow, so that admitting one preempts no other."""
        return sum(not sequence.leaves for sequence in self.seated)

    # Confirming.

    def confirm(self, step: Step, results: list[Sampled]) -> None:
        """Take in a finished step's results, one for each of `step.sequences()`."""
        self._settling.difference_update(settle.slot for settle in step.settles)
        self.prefilled_tokens += step.prefill_tokens
        self._budget.confirm(step)
        for chunk, sampled in zip(step.chunks, results[len(step.decodes) :], strict=True):
            if not sampled.error:
                # Without a slot any position will do, so the end of every chunk is filed.
                checkpoints = chunk.checkpoints if self.memory.layout.slot else [(chunk.end, 0)]
                for position, slot in checkpoints:
                    self._file(chunk.sequence, position, slot)
        for pin in step.pins:
            self.memory.release(pin)
        for decode, sampled in zip(step.decodes, results, strict=False):
            self._take_in(decode.sequence, self._accept(decode, sampled), sampled)
        for chunk, sampled in zip(step.chunks, results[len(step.decodes) :], strict=True):
            self._take_in(chunk.sequence, chunk.end, sampled)

    def _accept(self, decode: Decode, sampled: Sampled) -> int:
        """The length that a row has reached. Its rejected drafts are as if never launched."""
        sequence, drafts = decode.sequence, decode.drafts
        if drafts.length and self.drafting:
            if sequence.phase is not Phase.ENDED:
                self.drafting.learn(drafts, len(sampled.tokens) - 1)
            elif sequence.launched == sequence.computed + 1 + drafts.length:
                del sampled.tokens[1:]  # the cache wants the state at the reply's end, not past it
            sequence.launched -= 1 + drafts.length - len(sampled.tokens)
        length = sequence.computed + len(sampled.tokens)
        sequence.settled = min(sequence.settled, length)
        return length

    def _take_in(self, sequence: Sequence, length: int, sampled: Sampled) -> None:
        sequence.computed = length
        is_next = length - len(sampled.tokens) + 1 == len(sequence.tokens)
        if sampled.error:
            if is_next and (before := sampled.tokens[:-1]):
                self._extend(sequence, Sampled(before, sampled.logprobs and sampled.logprobs[:-1]))
            sequence.spoiled = True
            self.fail(sequence, sampled.error, sampled.bad_request)
        elif is_next:
            self._extend(sequence, sampled)
        if sequence.phase is not Phase.RUNNING:
            self._vacate_if_idle(sequence)

    def _extend(self, sequence: Sequence, sampled: Sampled) -> None:
        position, job = len(sequence.tokens), sequence.job
        sequence.tokens.extend(sampled.tokens)
        if sequence.phase is Phase.ENDED:
            return  # recorded only because a step in flight may take it in
        finish = sequence.finish()
        output = Output(
            job.request, job.attempt, position, sampled.tokens, sampled.logprobs, finish
        )
        self.outbox.append((sequence.router, output))
        if finish:
            self.end(sequence)
        elif sequence.leaves and sequence.phase is Phase.RUNNING:
            sequence.phase = Phase.PARKED

    def _vacate_if_idle(self, sequence: Sequence) -> None:
        """The one path on which an ended or preempted sequence gives its memory back."""
        leaving = sequence.phase in (Phase.WAITING, Phase.ENDED)
        if not leaving or not sequence.holding or sequence.in_flight:
            return
        if sequence.resumes_from:
            self.memory.release(sequence.resumes_from)
        elif self._file(sequence, sequence.computed, sequence.holding.slot):
            self.settle(sequence)
        sequence.resumes_from = None
        self.memory.release(self.unseat(sequence))

    def _file(self, sequence: Sequence, position: int, slot: int) -> bool:
        assert sequence.holding
        if not self.memory.caching or sequence.spoiled or not position:
            return False
        tokens = sequence.packed(position)
        self.memory.tree.file(sequence.job.salt, tokens, sequence.holding.pages, slot)
        return True
