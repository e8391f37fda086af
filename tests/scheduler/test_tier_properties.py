"""The property test's world, with tiers whose copies are slow, out of order, late or lost."""

import os
import random
from collections import defaultdict

import pytest

from baton.protocol.tokens import pack
from baton.scheduler.drafters import HeadDrafter
from baton.scheduler.drafting import Drafting
from tests.scheduler.device import LAYOUTS
from tests.scheduler.test_properties import WEIGHTS, World, replay
from tests.scheduler.tiers import FakeTiers

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 6))
EVENTS = WEIGHTS | {"copy": 12, "evict": 3, "forget_host": 1, "restore": 1}
EVENTS |= {"delete_file": 0.5, "time_out": 0.5, "reset": 0.3}


class TieredWorld(World):
    def __init__(self, layout, pages, slots, seats, budget, seen, drafting, blocks, with_disk):
        super().__init__(layout, pages, slots, seats, budget, True, seen, drafting)
        self.fake = FakeTiers(self.scheduler, self.device, blocks, with_disk)
        self.mirrors = defaultdict(dict)

    def copy(self, rng):
        for _ in range(rng.choice([1, 2, 10])):
            if self.fake.pending:
                self.fake.finish(rng.randrange(len(self.fake.pending)))

    def forget_host(self, rng):
        for checkpoint in self.tree.deepest_first():
            self.tree.evict(checkpoint)
        for checkpoint in self.fake.host.tree.deepest_first():
            if rng.random() < 0.7:
                self.fake.host.evict(checkpoint)

    def restore(self, rng):
        self.scheduler.restore("", pack(rng.choice(self.texts)), lambda: self.push(rng))

    def delete_file(self, rng):
        if self.fake.files:
            del self.fake.files[rng.choice(list(self.fake.files))]

    def time_out(self, rng):
        if self.fake.timers:
            self.fake.timers.pop()()

    def reset(self, rng):
        answers = []
        self.scheduler.forget_prefixes(answers.append)
        while self.fake.pending:
            self.fake.finish()
        self.fake.tiers.advance()
        assert answers == [True]
        for tree in self.tree, *self.fake.tiers.trees.values():
            assert not tree.checkpoints, "a copy that was under way brought a prefix back"

    def depart(self, rng):
        super().depart(rng)
        if self.fake.pending:  # winding down calls it on each turn
            self.fake.finish()

    def check(self):
        super().check()
        self.fake.check()
        for tier, tree in self.fake.tiers.trees.items():
            wanted = {id: (each.salt, each.tokens()) for id, each in tree.checkpoints.items()}
            assert replay(tree.take_events(), self.mirrors[tier]) == wanted
            assert replay(tree.snapshot(), {}) == wanted

    def other_holdings(self):
        own = {save.pin for save in self.fake.tiers._saves.values() if save.pin}
        return [*own, *(load.holding for load in self.fake.tiers._loads.values())]

    def end_copies(self):
        while self.fake.pending or self.fake.tiers.holds_memory or self.device.queue:
            self.copy(random.Random(0))
            self._half_turn()
        while self.pushes:
            self.pushed(None)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_state_from_a_tier_is_exact_and_nothing_leaks_whatever_happens(name):
    layout, seen, loaded = LAYOUTS[name], defaultdict(int), defaultdict(int)
    per_slot = -(-layout.slot_bytes // layout.page_bytes)
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        can_reject = layout.journal or not layout.slot
        drafting = Drafting(HeadDrafter(), 3, 9) if can_reject and seed % 2 else None
        sizes = [rng.choice(each) for each in ([3, 5, 8, 12], [1, 2, 4, 8], [1, 2, 4], [17, 512])]
        blocks = rng.choice([2, 6, 30]) * (2 + per_slot)
        world = TieredWorld(layout, *sizes, seen, drafting, blocks, with_disk=seed % 3)
        for _ in range(120):
            (event,) = rng.choices(list(EVENTS), list(EVENTS.values()))
            if event in ("admit", "fork", "crowd") and len(world.scheduler.waiting) > 2:
                event = "run"
            getattr(world, event)(rng)
            world.check()
        world.wind_down(rng)
        host = world.fake.host
        for checkpoint in host.tree.deepest_first():
            host.evict(checkpoint)
        assert host.blocks.free == host.blocks.total
        loaded["host"] += world.fake.tiers.loaded_tokens
        loaded["disk"] += world.fake.disk.loaded_tokens if world.fake.disk else 0
    assert loaded["host"] and loaded["disk"], f"the examples missed something: {dict(loaded)}"
