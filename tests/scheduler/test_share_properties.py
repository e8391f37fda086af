"""The events of `test_properties`, with requests of many choices and images that come and go."""

import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from baton.engine.images import images_in
from baton.protocol.images import Image
from baton.scheduler.sequence import Phase, Sequence
from tests.scheduler.device import LAYOUTS
from tests.scheduler.test_properties import EXAMPLES, WEIGHTS, World

DIGESTS = [bytes([number]) for number in range(6)]


class SharedWorld(World):
    def __init__(self, layout, pages, slots, seats, *rest):
        super().__init__(layout, pages, slots, seats, *rest)
        self.seats = seats
        launch = self.device.launch

        def checked(step):
            for image in (image for chunk in step.chunks for image in images_in(chunk)):
                assert image.digest in self.scheduler.encoded
                self.seen["images"] += 1
            launch(step)

        self.device.launch = checked

    def _job(self, rng, like=None):
        job = super()._job(rng, like)
        if job.prompt_len < 3 or rng.random() < 0.7:
            return job
        start, end = sorted(rng.sample(range(job.prompt_len), 2))
        return replace(job, images=(Image(start, end - start, 1, rng.choice(DIGESTS), b""),))

    def fork(self, rng):
        job = self._job(rng)
        for _ in range(rng.randint(2, 8)):
            choice = replace(self._job(rng, rng.choice([job, job, None])), group=job.request)
            self.scheduler.add(self._track(Sequence(choice, "router")))

    def encode(self, rng):
        self.scheduler.encoded = set(rng.sample(DIGESTS, rng.randint(0, len(DIGESTS))))

    def check(self):
        super().check()
        held = (s for s in self.scheduler.seated if s.phase in (Phase.RUNNING, Phase.PARKED))
        for group, seats in Counter(each.job.group for each in held).items():
            assert not group or seats <= max(0.75 * self.seats, 1)
        self.seen["held back"] += bool(self.scheduler._held_back)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_choice_ends_exactly_within_its_share_and_no_step_lacks_an_image(name):
    seen, weights = defaultdict(int), WEIGHTS | {"fork": 4, "encode": 3}
    for example in range(EXAMPLES // 5):
        rng = random.Random(example)
        sizes = [rng.choice(each) for each in ([3, 6, 12], [2, 8, 30], [1, 4, 8], [17, 512])]
        world = SharedWorld(LAYOUTS[name], *sizes, rng.random() < 0.9, seen)
        for event in rng.choices(list(weights), list(weights.values()), k=50):
            is_long = event in ("admit", "fork", "crowd") and len(world.scheduler.waiting) > 4
            getattr(world, "run" if is_long else event)(rng)
            world.check()
        world.scheduler.encoded = set(DIGESTS)
        world.wind_down(rng)
    assert min(seen["images"], seen["held back"], seen["preemptions"]) > 0
