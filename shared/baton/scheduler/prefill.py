"""How a prompt is cut into chunks and segments, and how prompts that arrive together share work."""

from bisect import bisect_right, insort

from baton.cache.memory import Memory
from baton.protocol.tokens import count, shared_length
from baton.scheduler.marks import MIN_BRANCH_SAVING, MIN_SAVING
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import MAX_SEGMENTS, Chunk, Segment, Step


def cut_chunk(sequence: Sequence, budget: int, memory: Memory, step: Step) -> Chunk:
    """Add the sequence's next tokens to `step`, with a segment ending at each checkpoint."""
    assert sequence.holding
    start = position = sequence.launched
    chunk = Chunk(sequence, start, min(sequence.prefill_end, start + budget))
    read = sequence.holding.slot if start else None
    if kept := sequence.resumes_from:
        read = kept.slot if start else None
        for page in kept.pages:
            own = sequence.holding.pages[start // memory.layout.page_tokens]
            step.page_copies.append((page, own))
        step.pins.append(kept)
        sequence.resumes_from = None

    while sequence.marks and sequence.marks[0] <= chunk.end:
        mark = sequence.marks.pop(0)
        checkpoint = memory.allocate_checkpoint(mark - sequence.marked)
        if checkpoint is None:
            continue
        step.pins.append(checkpoint)
        chunk.checkpoints.append((mark, checkpoint.slot))
        chunk.segments.append(Segment(mark - position, read, checkpoint.slot))
        position, read, sequence.marked = mark, checkpoint.slot, mark
        if len(chunk.segments) == MAX_SEGMENTS:
            chunk.end = mark

    if position < chunk.end:
        chunk.segments.append(Segment(chunk.end - position, read, sequence.holding.slot))
    elif read:
        sequence.resumes_from = memory.pin(slot=read)  # the next chunk starts from the checkpoint
    sequence.launched = chunk.end
    step.chunks.append(chunk)
    return chunk


def mark_branch(leader: Sequence, waiting: Sequence) -> None:
    """Have `leader` keep a checkpoint where a sequence that has no turn yet will leave it."""
    if leader.job.salt != waiting.job.salt or waiting.scores_prompt:
        return
    shared = shared_length(leader.job.tokens, waiting.job.tokens)
    shared = min(shared, leader.prefill_end - 1, len(waiting.tokens) - 1)
    if shared <= leader.launched or shared - waiting.found < MIN_BRANCH_SAVING:
        return
    place = bisect_right(leader.marks, shared)
    if shared - (leader.marks[place - 1] if place else leader.marked) >= MIN_SAVING:
        leader.marks.insert(place, shared)


def find_leader(
    sequence: Sequence, prefix: bytes, resume: int, prefilling: list[Sequence], has_slot: bool
) -> tuple[Sequence, int] | None:
    """The prefilling sequence that shares the most of `prefix`, if that beats `resume`."""
    best = None
    for other in prefilling:
        if other.job.salt != sequence.job.salt:
            continue
        shared = min(shared_length(other.job.tokens, prefix), other.prefill_end - has_slot)
        is_fork = shared == count(prefix)
        worthwhile = shared - resume >= (1 if is_fork else MIN_BRANCH_SAVING)
        if worthwhile and (best is None or shared > best[1]):
            best = other, shared
    return best


def follow(leader: Sequence, shared: int, resume: int, has_slot: bool) -> int | None:
    """The position to wait for the leader to reach, or None if it has nothing more to give."""
    if not has_slot:
        return shared if leader.computed < shared else None
    if leader.launched < shared:
        if shared not in leader.marks:
            insort(leader.marks, shared)
        return shared
    in_flight = leader.computed < leader.marked
    return leader.marked if in_flight and resume < leader.marked <= shared else None
