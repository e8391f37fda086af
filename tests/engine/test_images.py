"""Images are encoded beside the steps and never in one, in memory that has a known bound."""

import hashlib
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.engine import images as images_module
from baton.engine.images import image_memory
from baton.loading.source import resolve
from baton.options import ModelOptions
from baton.protocol.images import Image
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from tests.engine.driver import Driver
from tests.support.images import build_seeing_qwen, noise, saved

SIDE = 6  # tokens, of an image of 24 by 24 pixels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_seeing_qwen(tmp_path_factory.mktemp("seeing"))


class SeeingDriver(Driver):
    def __init__(self, folder):
        super().__init__(folder, max_num_batched_tokens=25)
        self.images, self.tower = self.engine.runner.images, self.engine.runner.model.vision
        self.encoded_on, self.most_kept, encode = [], 0, self.tower.encode

        def recorded(pixels):
            self.encoded_on.append(threading.current_thread())
            return encode(pixels)

        self.tower.encode = recorded

    def show(self, *files, salt=""):
        tokens, images = [1000], []
        for data in files:
            images.append(Image(len(tokens), SIDE**2, SIDE, hashlib.sha256(data).digest(), data))
            tokens += [*images[-1].tokens(), 1001]
        sampling = Sampling(max_tokens=4, temperature=0, logprobs=0)
        fields = {"sampling": sampling, "images": tuple(images), "salt": salt}
        job = Job(
            request=next(self._names),
            attempt=0,
            tokens=pack(tokens),
            prompt_len=len(tokens),
            **fields,
        )
        self.scheduler.add(Sequence(job, "router"))
        return self.replies[job.request]

    def finish(self):
        """As a worker's loop does."""
        woken = threading.Semaphore(0)
        while self.scheduler.sequences:
            stepped = self.step()
            if not self.images.advance(self.scheduler, woken.release) and not stepped:
                assert woken.acquire(timeout=30)
            self.most_kept = max(self.most_kept, self.images.kept_tokens)
        super().finish()


def test_more_images_than_are_kept_give_the_same_replies_and_no_step_encodes(folder, monkeypatch):
    driver, files = SeeingDriver(folder), [saved(noise(24, 24, seed)) for seed in range(9)]
    monkeypatch.setattr(images_module, "KEPT_TOKENS", 2 * SIDE**2)
    tight = [driver.show(*files[first::3]) for first in range(3)]
    driver.finish()
    assert driver.most_kept == 2 * SIDE**2
    monkeypatch.undo()
    roomy = [driver.show(*files[first::3], salt="again") for first in range(3)]
    driver.finish()
    for one, other in zip(tight, roomy, strict=True):
        assert one.tokens == other.tokens and one.logprobs == pytest.approx(
            other.logprobs, abs=1e-4
        )
    assert driver.encoded_on and threading.current_thread() not in driver.encoded_on


def test_an_image_is_encoded_once_for_all_choices_and_a_broken_one_fails_alone(folder):
    driver, data = SeeingDriver(folder), saved(noise(24, 24))
    choices = [driver.show(data, salt=str(number)) for number in range(3)]
    broken = driver.show(data, data[:-900])
    driver.finish()
    assert [each.finish for each in choices] == ["length"] * 3 and len(driver.encoded_on) == 1
    assert "Image 2" in broken.error


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {id(each.untyped_storage()) for each in tree_leaves(args) if torch.is_tensor(each)}
        for storage in (
            each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)
        ):
            if id(storage) not in given:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_memory_set_aside_covers_the_largest_image_without_much_to_spare(
    folder, monkeypatch, dtype
):
    monkeypatch.setattr(images_module, "KEPT_TOKENS", 0)
    source = resolve(ModelOptions(model=str(folder)), weights=False)
    tower = Driver(folder, dtype=str(dtype).removeprefix("torch.")).engine.runner.model.vision
    with torch.no_grad(), Peak() as peak:
        kept = tower.encode(torch.zeros((64, 64, 3), dtype=torch.uint8))
    set_aside = image_memory(source, dtype.itemsize, source.max_model_len) - kept.nbytes
    assert peak.bytes <= set_aside <= 1.5 * peak.bytes
