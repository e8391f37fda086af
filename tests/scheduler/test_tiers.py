"""What waits for a copy, and what does not."""

from baton.protocol.messages import Started
from baton.scheduler.sequence import Phase
from tests.scheduler.test_scheduler import Bench, text
from tests.scheduler.tiers import FakeTiers


class TieredBench(Bench):
    def __init__(self, blocks=1000, **sizes):
        super().__init__(**sizes)
        self.fake = FakeTiers(self.scheduler, self.device, blocks, with_disk=False)

    def turns(self, count, copying=True):
        for _ in range(count):
            self.turn()
            while copying and self.fake.pending:
                self.fake.finish()

    def keep_in_host_only(self, prompt):
        self.add(prompt, 1)
        self.turns(10)
        for checkpoint in self.memory.tree.deepest_first():
            self.memory.tree.evict(checkpoint)

    def cached(self, sequence):
        started = (item for _, item in self.scheduler.outbox if isinstance(item, Started))
        return next(each.cached_tokens for each in started if each.request == sequence.job.request)


def test_a_request_that_waits_for_a_load_is_passed_and_its_like_share_the_load():
    bench, history = TieredBench(), text(700, 1)
    bench.keep_in_host_only(history)
    waiting = [bench.add(history + text(20, seed)) for seed in (2, 3)]
    other = bench.add(text(50, 4))
    bench.turns(6, copying=False)
    assert other.phase is Phase.ENDED and {each.phase for each in waiting} == {Phase.WAITING}
    bench.turns(10)
    assert [bench.cached(each) for each in waiting] == [700, 700]
    assert bench.fake.tiers.loaded_tokens == 700


def test_a_running_sequence_takes_pages_whose_save_has_not_ended():
    bench = TieredBench(pages=6)
    bench.add(text(250, 1), 1)
    running = bench.add(text(10, 2), 300)
    bench.turns(310, copying=False)
    assert running.phase is Phase.ENDED and not bench.scheduler.preemptions
    bench.turns(3)
    assert bench.fake.tiers.look("", bench.add(text(251, 1)).packed())[0] == 0
    bench.fake.check()


def test_pages_that_prefixes_share_are_in_host_memory_once():
    bench, system = TieredBench(layout="attention only"), text(640, 1)
    for seed in range(2, 7):
        bench.keep_in_host_only([*system, seed, *text(63, seed)])
    blocks = bench.fake.host.blocks
    assert blocks.total - blocks.free == 10 + 5


def test_a_full_host_tier_keeps_the_prefix_that_the_device_goes_on_hitting():
    bench, popular = TieredBench(layout="attention only", blocks=12), text(192, 0)
    for seed in range(1, 20):
        bench.add(popular, 1)
        bench.add(text(192, seed), 1)
        bench.turns(6)
    sequence = bench.add(popular)
    assert bench.fake.tiers.look("", sequence.packed())[0] == 192
