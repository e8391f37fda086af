"""Host memory and a disk for the fake device. Copies end when a test says so, in any order."""

import copy

from baton.cache.disk import DiskCache
from baton.cache.host import HostCache
from baton.cache.tiers import Tiers
from baton.protocol.tokens import unpack
from tests.scheduler.device import states


class FakeTiers:
    def __init__(self, scheduler, device, blocks, with_disk):
        layout = scheduler.memory.layout
        self.device = device
        self.host = HostCache(layout, blocks * layout.page_bytes)
        self.disk = DiskCache(self.host, self) if with_disk else None
        self.tiers = Tiers(scheduler.memory, self.host, self, scheduler.is_settled, self.disk)
        scheduler.tiers = self.tiers
        self.blocks = {}
        self.files = {}  # by name: pages and slot
        self.pending = []
        self.timers = []

    def finish(self, index=0):
        self.pending.pop(index)()

    def save(self, job, done):
        """A real copy reads at some moment between its start and its end. Try both."""

        def read():
            pages = {block: copy.deepcopy(self.device.pages[page]) for page, block in job.pages}
            return pages | dict.fromkeys(job.slot_blocks, self.device.slots.get(job.slot))

        def end():
            late = read()
            self.blocks |= early if len(self.blocks) % 2 else late
            done()

        early = read()
        self.pending.append(end)

    def load(self, job, done):
        def end():
            for page, block in job.pages:
                self.device.pages[page] = copy.deepcopy(self.blocks[block])
            if job.slot:
                self.device.slots[job.slot] = self._slot(job.slot_blocks)
            done()

        self.pending.append(end)

    def pays(self, blocks, saving):
        return True

    def read(self, stored, saving, done, late):
        def end():
            name = stored.salt, stored.tokens
            if ok := name in self.files:
                pages, slot = self.files[name]
                self.blocks |= zip(stored.pages, pages[stored.first :], strict=False)
                self.blocks |= dict.fromkeys(stored.slot, slot)
            else:
                self.blocks |= dict.fromkeys([*stored.pages, *stored.slot], "half a file")
                self.disk.lost(name)
            self.timers[:] = [each for each in self.timers if each is not late]
            done(ok)

        self.pending.append(end)
        self.timers.append(late)

    def write(self, stored, done):
        def end():
            name = stored.salt, stored.tokens
            self.files[name] = [self.blocks[each] for each in stored.pages], self._slot(stored.slot)
            self.disk.found(name, *name)
            done()

        self.pending.append(end)

    def clear(self, done):
        def end():
            for name in list(self.disk._names):
                self.disk.lost(name)
            self.files.clear()
            done(True)

        self.pending.append(end)

    def _slot(self, blocks):
        (state,) = {self.blocks[block] for block in blocks} or {None}
        return state

    def check(self):
        """Every checkpoint in host memory holds exactly the state of its tokens."""
        for checkpoint in self.host.tree.checkpoints.values():
            tokens = checkpoint.tokens()
            truth = states(checkpoint.salt, tuple(unpack(tokens)))
            pages = [
                self.blocks[each] for each in self.host.tree.match(checkpoint.salt, tokens).pages
            ]
            for ratio in self.device.ratios:
                found = [entry for page in pages for entry in page[ratio]]
                assert found[: len(truth[ratio::ratio])] == truth[ratio::ratio]
            if checkpoint.slot:
                assert self._slot(self.host.slot_blocks(checkpoint.slot)) == truth[-1]
