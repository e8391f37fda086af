"""A device that computes nothing, and knows what every page entry, slot and journal holds.

The state after some tokens is a hash of the salt and all of them, so two states are equal only
if their prefixes are. A page entry holds the state at the last token that it stands for.
"""

from itertools import accumulate

from baton.cache.layout import CacheLayout, CacheTensor
from baton.scheduler.step import JOURNAL_STEPS, MAX_SEGMENTS, Sampled

VOCAB = 40
REJECTED = "a rejected draft's"

KEYS = CacheTensor("keys", "bfloat16", 8, (4, 256))
LAYOUTS = {
    "attention only": CacheLayout((KEYS,)),
    "hybrid": CacheLayout(
        (KEYS,),
        slot=(CacheTensor("state", "float32", 3, (8, 128, 128)),),
        journal=(CacheTensor("updates", "float32", 3, (JOURNAL_STEPS, 8, 257)),),
    ),
    "DeepSeek-V4": CacheLayout(
        (
            CacheTensor("fine", "bfloat16", 21, (512,), tokens_per_entry=4),
            CacheTensor("index", "uint8", 21, (128,), tokens_per_entry=4),
            CacheTensor("coarse", "bfloat16", 20, (512,), tokens_per_entry=128),
        ),
        slot=(
            CacheTensor("window", "bfloat16", 43, (128, 512)),
            CacheTensor("fine_buffer", "float32", 21, (8, 2, 1024)),
            CacheTensor("coarse_buffer", "float32", 20, (128, 2, 512)),
        ),
    ),
}


def advance(state, token):
    return hash((state, token))


_known = {}


def states(salt, tokens):
    """Item n is the state after n tokens. Most calls ask for one token more than an earlier one."""
    if (found := _known.get((salt, tokens))) is None:
        if len(_known) > 4096:
            _known.clear()
        if before := _known.get((salt, tokens[:-1])):
            found = [*before, advance(before[-1], tokens[-1])]
        else:
            found = list(accumulate(tokens, advance, initial=len(salt)))
        _known[salt, tokens] = found
    return found


def next_token(state):
    return state % VOCAB


class Device:
    """It runs a step as late as a GPU could: just before the step is confirmed."""

    def __init__(self, memory):
        self.layout = layout = memory.layout
        self.ratios = sorted({tensor.tokens_per_entry for tensor in layout.paged})
        self.pages = {}  # by page, then by ratio: a list of entries, None where unwritten
        self.slots = {}
        self.journals = {}
        self.newest = {}
        self.rejected = {}
        self.queue = []
        self.overwritable = set()  # pages that were copied, perhaps with a stranger's later entries
        self._watch(memory.pages, "pages", self._wipe_page)
        self._watch(memory.slots, "slots", lambda slot: self.slots.pop(slot, None))

    def _watch(self, ledger, kind, wipe):
        take = ledger.take

        def take_and_wipe(count):
            taken = take(count)
            for launch in self.queue:
                assert not launch[kind] & set(taken), f"{kind} of a step in flight were handed out"
            for id in taken:
                wipe(id)
            return taken

        ledger.take = take_and_wipe

    def _wipe_page(self, page):
        self.pages[page] = {r: [None] * (self.layout.page_tokens // r) for r in self.ratios}
        self.overwritable.discard(page)

    def launch(self, step):
        """Note all that the device is told. It may not look at a sequence's memory later."""
        rows = []
        for decode in step.decodes:
            sequence, position = decode.sequence, decode.position
            known = list(sequence.tokens[position : position + 1])
            rows.append((sequence, *self._place(sequence), position, known, decode, None))
        for chunk in step.chunks:
            tokens = list(chunk.sequence.tokens[chunk.start : chunk.end])
            assert sum(segment.length for segment in chunk.segments) == len(tokens) > 0
            assert all(segment.length > 0 for segment in chunk.segments)
            assert len(chunk.segments) <= MAX_SEGMENTS
            place = self._place(chunk.sequence)
            rows.append((chunk.sequence, *place, chunk.start, tokens, None, list(chunk.segments)))
        assert len({row[1] for row in rows}) == len(rows), "two rows have one seat"

        pages = {page for row in rows for page in row[3]}.union(*step.page_copies)
        reads, writes = {}, {}
        for _, seat, slot, _, _, _, _, segments in rows:
            for _, read, write in segments or [(1, slot, slot)]:
                reads.setdefault(read, set()).add(seat)
                writes.setdefault(write, set()).add(seat)
        for slot in writes.keys() - {0}:
            assert len(writes[slot] | reads.get(slot, set())) == 1, "rows race for a slot"
        folds = list(step.settles)
        slots = {*reads, *writes, *(fold.slot for fold in folds)}
        self.queue.append(
            {"step": step, "folds": folds, "rows": rows, "pages": pages, "slots": slots}
        )

    def _place(self, sequence):
        return sequence.seat, sequence.holding.slot, list(sequence.holding.pages)

    def finish(self, spoiled):
        """Run the oldest step. The sequences in `spoiled` compute NaN."""
        launch = self.queue.pop(0)
        step = launch["step"]
        for seat, slot, steps, unsure in launch["folds"]:
            self._fold(seat, slot, steps - (self.rejected[seat] if unsure else 0))
        for source, target in step.page_copies:
            self.pages[target] = {r: list(entries) for r, entries in self.pages[source].items()}
            self.overwritable.add(target)
        return step, [self._run(*row, nan=row[0] in spoiled) for row in launch["rows"]]

    def _run(self, sequence, seat, slot, pages, start, tokens, decode, segments, nan):
        # The step before is confirmed by now, so the host knows the token that it sampled.
        tokens = tokens or [self.newest[seat]]
        lag = self.rejected[seat] if decode and decode.unsure else 0
        start -= lag
        prefix = (*sequence.tokens[:start], *tokens)
        assert nan or prefix == tuple(sequence.tokens[: len(prefix)])
        accepted = self._accepted(sequence, prefix, decode.drafts) if decode and not nan else []
        tokens, rejected = tokens + accepted, decode.drafts.length - len(accepted) if decode else 0
        truth = states(sequence.job.salt, (*prefix, *accepted))
        if nan:
            truth = truth[: start + 1] + ["NaN"] * len(tokens)
        else:
            self.check_pages(pages, truth[: start + 1])
        self.write_pages(pages, truth + [REJECTED] * rejected, start)

        if self.layout.slot and segments:
            position = start
            for length, read, write in segments:
                found = truth[0] if read is None else self.slots.get(read)
                assert nan or found == truth[position], "a segment read the wrong state"
                position += length
                self.slots[write] = truth[position]
        elif self.layout.slot:
            steps = max(decode.journaled - lag, 0) if self.layout.journal else 0
            journal = self.journals[seat] = self.journals.get(seat, [])[:steps] + tokens
            assert len(journal) == steps + len(tokens), "a step lies outside its journal"
            assert len(journal) + rejected <= JOURNAL_STEPS, "drafts overflow the journal"
            if not nan:
                found = list(accumulate(journal, advance, initial=self.slots.get(slot, 0)))[-1]
                assert found == truth[-1], "a decode read the wrong state"
            if nan or not self.layout.journal:
                self.slots[slot] = truth[-1]
        self.newest[seat] = 0 if nan else next_token(truth[-1])
        if decode and decode.drafts.length:
            self.rejected[seat] = rejected
        return Sampled([*accepted, self.newest[seat]], error="NaN" if nan else None)

    def _accepted(self, sequence, prefix, drafts):
        """Its own draft head is right three times in four."""
        state, accepted = states(sequence.job.salt, prefix)[-1], []
        for nth in range(drafts.length):
            token = next_token(state)
            right = drafts.tokens[nth] == token if drafts.tokens else state // VOCAB % 4
            if not right or token in sequence.job.sampling.stop_tokens:
                break
            accepted.append(token)
            state = advance(state, token)
        return accepted

    def _fold(self, seat, slot, steps):
        if self.layout.journal:
            for token in self.journals[seat][:steps]:
                self.slots[slot] = advance(self.slots[slot], token)

    def write_pages(self, pages, truth, start):
        size = self.layout.page_tokens
        for ratio in self.ratios:
            for end in range(start // ratio * ratio + ratio, len(truth), ratio):
                page, entry = pages[(end - 1) // size], (end - 1) % size // ratio
                entries = self.pages[page][ratio]
                assert entries[entry] in (None, REJECTED) or page in self.overwritable, "rewritten"
                entries[entry] = truth[end]

    def check_pages(self, pages, truth):
        for ratio in self.ratios:
            wanted, found = truth[ratio::ratio], []
            for page in pages:
                found += self.pages[page][ratio]
            assert found[: len(wanted)] == wanted, "the pages hold other tokens"

    def check_state(self, salt, tokens, pages, slot, settled=True):
        truth = states(salt, tuple(tokens))
        self.check_pages(pages, truth)
        if self.layout.slot and settled:
            assert self.slots.get(slot) == truth[-1], "the slot holds another state"
