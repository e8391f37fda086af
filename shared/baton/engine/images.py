"""Encodes prompts' images ahead of their steps, and gives a step its share of them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from baton.engine.staging import upload
from baton.layers.vision import VisionTower
from baton.loading.images import ImageError, read_pixels
from baton.loading.source import ModelSource
from baton.protocol.images import Image, rotary_lag
from baton.scheduler.scheduler import Scheduler
from baton.scheduler.step import Chunk, Step

KEPT_TOKENS = 2**15  # of embeddings, unless one image alone has more
ALLOCATOR_SLACK = 1.1


class Images:
    """One thread encodes, an image at a time. All else belongs to the engine's thread.

    A step never waits for it: the scheduler plans no token of an image that is not `encoded`.
    """

    def __init__(self, tower: VisionTower | None, device: torch.device) -> None:
        self._tower = tower
        self._device = device
        self._stream = torch.cuda.Stream(device) if tower and device.type == "cuda" else None
        # A new thread begins on GPU 0, and would open a context there.
        choose_gpu = partial(torch.cuda.set_device, device) if self._stream else None
        self._thread = ThreadPoolExecutor(1, "images", choose_gpu)
        self._kept: dict[bytes, Tensor] = {}  # by digest, the longest unused first
        self._encoding: tuple[Image, Future[Tensor]] | None = None

    def advance(self, scheduler: Scheduler, wake: Callable[[], None]) -> bool:
        """Take in an image that is done, and begin the next one. Says whether one was done.

        Call it between steps. `wake` is called, on any thread, when there is one to take in.
        """
        if self._tower is None or (self._encoding and not self._encoding[1].done()):
            return False
        done, self._encoding = self._encoding, None
        if done:
            self._take_in(*done, scheduler)
        wanted = _wanted(scheduler)
        if image := next((each for each in wanted.values() if each.digest not in self._kept), None):
            for digest in [digest for digest in self._kept if digest not in wanted]:
                if self.kept_tokens + image.length > KEPT_TOKENS:
                    del self._kept[digest]
                    scheduler.encoded.remove(digest)
            self._encoding = image, self._thread.submit(self._embeddings, image)
            self._encoding[1].add_done_callback(lambda _: wake())
        return done is not None

    @property
    def kept_tokens(self) -> int:
        return sum(each.shape[0] * each.shape[1] for each in self._kept.values())

    def rehearse(self) -> None:
        """Load the tower's kernels, so that the first image need not."""
        if self._tower:
            self._encode(np.zeros((32 * self._tower.settings.cell,) * 2 + (3,), np.uint8))

    def write(self, step: Step, embedding: Tensor, rotation: Tensor) -> None:
        """Fill in both tables' row for each token of an image, by its index in the step."""
        assert self._tower
        first = step.decode_tokens
        for chunk in step.chunks:
            for image in images_in(chunk):
                whole = self._kept[image.digest] = self._kept.pop(image.digest)
                if self._stream:
                    whole.record_stream(torch.cuda.current_stream())
                start, end = max(image.start, chunk.start), min(image.end, chunk.end)
                at = slice(first + start - chunk.start, first + end - chunk.start)
                embedding[at] = whole.flatten(0, 1)[start - image.start : end - image.start]
                row, column = np.divmod(np.arange(start, end) - image.start, whole.shape[1])
                corner = image.start - rotary_lag(chunk.sequence.job.images, image.start)
                positions = corner + np.stack([0 * row, row, column], axis=1)
                rotation[at] = self._tower.text_rotation(upload(positions, self._device))
            first += chunk.end - chunk.start

    def _take_in(self, image: Image, embeddings: Future[Tensor], scheduler: Scheduler) -> None:
        try:
            self._kept[image.digest] = embeddings.result()
            scheduler.encoded.add(image.digest)
        except ImageError as error:
            for sequence in list(scheduler.seated):
                digests = [each.digest for each in sequence.job.images]
                if sequence.prefilling and image.digest in digests:
                    number = digests.index(image.digest) + 1
                    reason = f"Image {number} of the request cannot be used: {error}."
                    scheduler.fail(sequence, reason, bad_request=True)

    def _embeddings(self, image: Image) -> Tensor:
        assert self._tower
        found = self._encode(read_pixels(image.data, self._tower.settings))
        rows, columns, _ = found.shape
        if (rows * columns, max(rows, columns)) != (image.length, image.side):
            raise ImageError("the router and the worker disagree on its size")
        return found

    def _encode(self, pixels: np.ndarray) -> Tensor:
        assert self._tower
        own_stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with torch.inference_mode(), own_stream:
            try:
                found = self._tower.encode(torch.from_numpy(pixels).to(self._device))
            except torch.OutOfMemoryError:
                raise ImageError("it is too large for the GPU's free memory") from None
            if self._stream:
                self._stream.synchronize()
        return found


def images_in(chunk: Chunk) -> list[Image]:
    images = chunk.sequence.job.images
    return [image for image in images if image.start < chunk.end and chunk.start < image.end]


def image_memory(source: ModelSource, itemsize: int, max_model_len: int) -> int:
    """The bytes that images may take on the device: those kept, and the largest being encoded."""
    if source.images is None:
        return 0
    config = source.config["vision_config"]
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    tokens = min(source.images.max_pixels // source.images.cell**2, max_model_len)
    kept = max(KEPT_TOKENS, tokens) * config["out_hidden_size"] * itemsize
    # For each patch. Pixels, position embeddings, rotations and a block's results stay throughout.
    values, head = 3 * patch**2, width // config["num_heads"]
    lasting = values * (1 + itemsize) + 4 * width + 8 * head + itemsize * (5 * width + inner)
    # The peak comes as pixels are scaled or queries and keys rotated, in float32, or in the MLP.
    passing = max(8 * values, (16 + 4 * itemsize) * width, itemsize * (3 * width + inner))
    patches = tokens * (source.images.cell // patch) ** 2
    return kept + int(ALLOCATOR_SLACK * patches * (lasting + passing))


def _wanted(scheduler: Scheduler) -> dict[bytes, Image]:
    """What running prefills have yet to read, as far as it fits: first the next image of each."""
    ahead = [
        [image for image in sequence.job.images if image.end > sequence.launched]
        for sequence in scheduler.seated
        if sequence.job.images and sequence.prefilling
    ]
    wanted: dict[bytes, Image] = {}
    room = KEPT_TOKENS
    for image in filter(None, chain.from_iterable(zip_longest(*ahead))):
        if image.digest not in wanted:
            if wanted and image.length > room:
                break
            wanted[image.digest] = image
            room -= image.length
    return wanted
