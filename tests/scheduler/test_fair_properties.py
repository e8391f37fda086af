"""The events of `test_properties`, among tenants with weights and priorities."""

import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from baton.protocol.messages import Claim
from baton.scheduler import fairness
from baton.scheduler.drafters import HeadDrafter
from baton.scheduler.drafting import Drafting
from baton.scheduler.sequence import Phase
from tests.scheduler.device import LAYOUTS
from tests.scheduler.test_properties import EXAMPLES, WEIGHTS, World
from tests.scheduler.test_scheduler import Bench, text

TENANTS = {"a": 1, "b": 1, "c": 0.01, "d": 50}


def claim_of(rng):
    tenant = rng.choice(list(TENANTS))
    return Claim(tenant, TENANTS[tenant], rng.choice([0, 0, 0, -1, 1]))


class FairWorld(World):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        scheduler, reserve = self.scheduler, self.scheduler.reserve
        displace = scheduler._displace_for

        def offered(sequence, *rest):
            list(scheduler.in_turn([sequence]))
            return reserve(sequence, *rest)

        def checked(sequence):
            before = list(scheduler.waiting)
            is_free = displace(sequence)
            for victim in set(scheduler.waiting) - set(before):
                assert victim.level != sequence.level and not victim.leaves
                assert victim.level.priority >= sequence.level.priority
                self.seen["displaced for a job" if sequence in before else "for a handoff"] += 1
            return is_free

        scheduler.reserve, scheduler._displace_for = offered, checked

    def _job(self, rng, like=None):
        return replace(super()._job(rng, like), claim=like.claim if like else claim_of(rng))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_reply_is_exact_and_nothing_leaks_whoever_is_displaced(name):
    seen, weights = defaultdict(int), WEIGHTS | {"admit": 9, "reserve": 4}
    for example in range(EXAMPLES // 8):
        rng = random.Random(example)
        sizes = [rng.choice(each) for each in ([4, 6, 12], [2, 8, 30], [1, 2, 4], [17, 512])]
        layout = LAYOUTS[name]
        drafts = example % 2 and (layout.journal or not layout.slot)
        drafting = Drafting(HeadDrafter(), 3, 9) if drafts else None
        world = FairWorld(layout, *sizes, rng.random() < 0.9, seen, drafting)
        for event in rng.choices(list(weights), list(weights.values()), k=50):
            is_long = event in ("admit", "fork", "crowd") and len(world.scheduler.waiting) > 4
            getattr(world, "run" if is_long else event)(rng)
            world.check()
        world.wind_down(rng)
    assert min(seen["displaced for a job"], seen["for a handoff"]) > 0


@pytest.mark.parametrize("caching", [True, False])
def test_nothing_starves_while_others_keep_coming(caching, monkeypatch):
    monkeypatch.setattr(fairness, "PATIENCE", 3)
    for example in range(EXAMPLES // 5):
        rng = random.Random(example)
        bench = Bench(pages=rng.choice([4, 6, 40]), seats=rng.choice([1, 2, 8]), budget=64)
        bench.memory.caching = bench.scheduler._keeps_slots = caching
        page, early = bench.memory.layout.page_tokens, []
        for turn in range(5000):
            while len(bench.scheduler.waiting) < 6:
                claim = claim_of(rng) if turn == 0 or example % 2 else Claim("d", 50, -turn)
                prompt = text(rng.choice([3, page - 1, 3 * page - 2]), rng.random())
                sequence = bench.add(prompt, rng.choice([1, 5]), claim=claim)
                early += [sequence] if turn == 0 else []
            bench.turn()
            if all(each.phase is Phase.ENDED for each in early):
                break
        else:
            pytest.fail(f"example {example} starves")
