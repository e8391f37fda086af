"""Continuous batching: admit, plan a step, confirm its results. It has no clock and no device.

Memory goes back only when no step in flight touches it. That one rule is what lets the receiver
of a handoff give free memory to NIXL, which knows nothing of CUDA streams.
"""

from baton.cache.memory import Holding, Memory
from baton.cache.tree import Match
from baton.protocol.messages import Failed, Notice, Output, Started
from baton.scheduler.drafting import Drafting
from baton.scheduler.marks import choose_marks
from baton.scheduler.prefill import cut_chunk, find_leader, follow, mark_branch
from baton.scheduler.sequence import Phase, Sequence
from baton.scheduler.shares import Shares, step_back
from baton.scheduler.step import JOURNAL_STEPS, Decode, Drafts, Sampled, Settle, Step

LOOKAHEAD = 64  # waiting sequences that a starting one compares itself with
AWAITING_IMAGES = 4  # the most sequences that hold memory while they wait for the vision tower
LONG_STEPS = 4  # a prefill with more than this many to go leaves half of each to shorter ones


class Scheduler:
    def __init__(
        self,
        memory: Memory,
        max_sequences: int,
        max_prefill_tokens: int,
        drafting: Drafting | None = None,
    ) -> None:
        self.memory = memory
        self.drafting = drafting
        self.row_tokens = 1 + (drafting.most if drafting else 0)  # the most in a decode row
        self.max_prefill_tokens = max_prefill_tokens
        self.sequences: dict[tuple[str, int], Sequence] = {}  # all that have not ended
        self.waiting: list[Sequence] = []
        self.seated: list[Sequence] = []  # all that hold memory, oldest first
        self.outbox: list[tuple[str, Output | Notice]] = []  # with the router that each is for
        self.encoded: set[bytes] = set()  # digests of the images that a step may use
        self.shares = Shares(memory, max_sequences)
        self.prefilled_tokens = 0
        self.preemptions = 0
        self._seats = list(range(max_sequences, 0, -1))
        self._next = Step()
        self._keeps_slots = memory.caching and bool(memory.layout.slot)
        self._settling: set[int] = set()
        self._full = False  # the last admission stopped for want of a seat or of memory
        self._overtaken = False  # and since then an arrival has been given room
        self._held_back: set[str] = set()  # groups that it found to have their share

    # What the worker asks of it.

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self.waiting.append(sequence)
        if not sequence.scores_prompt:
            sequence.found = self.memory.tree.match(sequence.job.salt, sequence.packed(-1)).resume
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

    def reserve(self, sequence: Sequence, tokens: int, shared: list[int]) -> bool:
        """Seat a sequence that a peer will fill. `activate` or `unseat` must follow."""
        # A preempted sequence comes first. Other waiting ones take turns with arrivals.
        first = next((s for s in self.waiting if s.job.group not in self._held_back), None)
        yields = first and (first.started or (self._full and self._overtaken))
        if yields or not self._seats:
            return False
        holding = self.memory.allocate(tokens, shared, self._spare_pages())
        if holding is None:
            return False
        self.sequences[sequence.key] = sequence
        self._overtaken = self._full
        self._seat(sequence, holding, Phase.ARRIVING)
        return True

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

    def queued_tokens(self) -> int:
        queued = sum(len(sequence.tokens) - sequence.found for sequence in self.waiting)
        behind = [each for each in self.seated if each.computed < each.prefill_end]
        return queued + sum(s.prefill_end - s.computed for s in behind if s.prefilling)

    # Planning.

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to run. Steps are confirmed in order."""
        if victim := self.shares.outgrown(self.seated):
            self._preempt(victim)
        decodes = self._plan_decodes()
        self._admit()
        step, self._next = self._next, Step()
        step.decodes = decodes
        prefilling = [s for s in self.seated if s.launched < s.prefill_end and s.prefilling]
        budget = self.max_prefill_tokens
        for_short = min(self._short_tokens(prefilling), budget // 2)
        for sequence in prefilling:
            is_long = self._is_long(sequence, sequence.launched)
            tokens = min(self._ready_tokens(sequence), budget - for_short if is_long else budget)
            if tokens > 0:
                chunk = cut_chunk(sequence, tokens, self.memory, step)
                budget -= chunk.end - chunk.start
                if not is_long:
                    for_short = max(for_short - (chunk.end - chunk.start), 0)
        return step if step.decodes or step.chunks or step.settles else None

    def _ready_tokens(self, sequence: Sequence) -> int:
        """Of a prefill, those that a step could take now."""
        reach = min(sequence.reach(sequence.launched, self.encoded), sequence.prefill_end)
        return reach - sequence.launched

    def _is_long(self, sequence: Sequence, start: int) -> bool:
        return len(sequence.tokens) - start > LONG_STEPS * self.max_prefill_tokens

    def _short_tokens(self, prefilling: list[Sequence]) -> int:
        return sum(self._ready_tokens(s) for s in prefilling if not self._is_long(s, s.launched))

    def _awaits_image(self, sequence: Sequence, start: int) -> bool:
        return sequence.reach(start, self.encoded) < len(sequence.tokens)

    def _plan_decodes(self) -> list[Decode]:
        decodes = []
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
        """Find one more page, preempting the youngest sequence for it if need be."""
        while sequence.phase is Phase.RUNNING:
            assert sequence.holding
            if self.memory.grow(sequence.holding):
                return True
            if any(other.phase in (Phase.WAITING, Phase.ENDED) for other in self.seated):
                break  # memory comes back with the step in flight
            self._preempt(next(s for s in reversed(self.seated) if s.phase is Phase.RUNNING))
        return False

    def _preempt(self, victim: Sequence) -> None:
        victim.phase = Phase.WAITING
        self.waiting.insert(0, victim)
        self.preemptions += 1
        self._vacate_if_idle(victim)

    def _admit(self) -> None:
        self._full = False
        self._held_back.clear()
        if not self.waiting:
            return
        prefilling = [sequence for sequence in self.seated if sequence.prefilling]
        budget = self.max_prefill_tokens - sum(map(self._ready_tokens, prefilling))
        for_short = self.max_prefill_tokens // 2 - self._short_tokens(prefilling)
        awaiting_images = sum(self._awaits_image(s, s.launched) for s in prefilling)
        queue = self.waiting[::-1]
        while queue and max(budget, for_short) > 0 and not (sequence := queue.pop()).holding:
            if not self._seats:
                self._full = True
                break
            if sequence.job.group in self._held_back:
                continue
            if budget <= 0 and self._is_long(sequence, sequence.found):
                continue
            if awaiting_images >= AWAITING_IMAGES and self._awaits_image(sequence, sequence.found):
                continue
            if sequence.awaits:
                leader, position = sequence.awaits
                if leader.prefilling and leader.computed < position:
                    continue
            match = self._match(sequence, prefilling)
            if sequence.awaits or (budget <= 0 and self._is_long(sequence, match.resume)):
                continue
            whole = match.pages[: match.resume // self.memory.layout.page_tokens]
            if not self.shares.allows(sequence, len(sequence.tokens), whole, self.seated):
                self._held_back.add(sequence.job.group)
                continue
            if not self._start(sequence, match):
                self._full = True
                break
            self._overtaken = False
            prefilling.append(sequence)
            budget -= self._ready_tokens(sequence)
            for_short -= self._short_tokens([sequence])
            awaiting_images += self._awaits_image(sequence, sequence.launched)
            if step_back(self.waiting, sequence):
                queue = self.waiting[::-1]

    def _match(self, sequence: Sequence, prefilling: list[Sequence]) -> Match:
        """What the cache has of a sequence. Sets `awaits` if another is about to add to that."""
        sequence.awaits = None
        if not self.memory.caching or sequence.scores_prompt:
            return Match()
        prefix, has_slot = sequence.packed(-1), bool(self.memory.layout.slot)
        match = self.memory.tree.match(sequence.job.salt, prefix)
        sequence.found = match.resume
        if found := find_leader(sequence, prefix, match.resume, prefilling, has_slot):
            leader, shared = found
            match.shared = max(match.shared, shared)
            if position := follow(leader, shared, match.resume, has_slot):
                sequence.awaits, sequence.found = (leader, position), position
        return match

    def _start(self, sequence: Sequence, match: Match) -> bool:
        length = len(sequence.tokens)
        allocated = self.memory.resume(match, length, self._spare_pages())
        if allocated is None and not self.seated and not self._settling:
            # It fits only in the room that the page it would copy takes up.
            match = Match()
            allocated = self.memory.resume(match, length)
        if allocated is None:
            return False
        holding, sequence.resumes_from = allocated
        self.memory.tree.credit(match, sequence.job.hints)
        self.waiting.remove(sequence)
        self._seat(sequence, holding, Phase.RUNNING)
        sequence.prefill_end = sequence.settled = length
        sequence.launched = sequence.computed = sequence.marked = match.resume
        if self._keeps_slots:
            sequence.marks = choose_marks(length, match, sequence.job.hints)
            for other in self.waiting[:LOOKAHEAD]:
                mark_branch(sequence, other)
        if not sequence.started:
            sequence.started = True
            self.outbox.append((sequence.router, Started(*sequence.key, match.resume)))
        return True

    def _seat(self, sequence: Sequence, holding: Holding, phase: Phase) -> None:
        sequence.holding, sequence.phase, sequence.seat = holding, phase, self._seats.pop()
        self.seated.append(sequence)

    def _spare_pages(self) -> int:
        """A page for each sequence that will grow, so that admitting one preempts no other."""
        return sum(not sequence.leaves for sequence in self.seated)

    # Confirming.

    def confirm(self, step: Step, results: list[Sampled]) -> None:
        """Take in a finished step's results, one for each of `step.sequences()`."""
        self._settling.difference_update(settle.slot for settle in step.settles)
        self.prefilled_tokens += step.prefill_tokens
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
