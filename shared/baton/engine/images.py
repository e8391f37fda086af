"""Encodes prompts' images ahead of their steps, and gives a step its share of them."""

import threading
from collections import OrderedDict
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from baton.engine.staging import upload
from baton.layers.vision import VisionTower
from baton.loading.images import ImageError, read_pixels
from baton.protocol.images import Image, rotary_lag
from baton.protocol.messages import Job
from baton.scheduler.step import Chunk, Step

KEPT_BYTES = 256 << 20  # of embeddings; one that is dropped before its step is encoded in the step


class Images:
    def __init__(self, tower: VisionTower | None, device: torch.device) -> None:
        self._tower = tower
        self._device = device
        self._stream = torch.cuda.Stream(device) if tower and device.type == "cuda" else None
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()
        self._keeping = threading.Lock()
        self._encoding = threading.Lock()  # one at a time, which bounds the working memory

    def prepare(self, job: Job) -> str | None:
        """Slow, and safe on any thread. The result says why the job cannot run, if it cannot."""
        for number, image in enumerate(job.images, 1):
            try:
                self._embeddings(image)
            except ImageError as error:
                return f"Image {number} of the request cannot be used: {error}."
        return None

    def rehearse(self) -> None:
        """Load the tower's kernels, so that the first image need not."""
        if self._tower:
            self._encode(np.zeros((32 * self._tower.settings.cell,) * 2 + (3,), np.uint8))

    def write(self, step: Step, embedding: Tensor, rotation: Tensor) -> None:
        """Fill in both tables' row for each token of an image, by its index in the step."""
        assert self._tower
        first = len(step.decodes)
        for chunk in step.chunks:
            for image in images_in(chunk):
                whole = self._embeddings(image)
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

    def _embeddings(self, image: Image) -> Tensor:
        with self._keeping:
            if image.digest in self._kept:
                self._kept.move_to_end(image.digest)
                return self._kept[image.digest]
        if self._tower is None:
            raise ImageError("the worker has loaded no vision tower")
        found = self._encode(read_pixels(image.data, self._tower.settings))
        rows, columns, _ = found.shape
        if (rows * columns, max(rows, columns)) != (image.length, image.side):
            raise ImageError("the router and the worker disagree on its size")
        with self._keeping:
            self._kept[image.digest] = found
            while sum(each.nbytes for each in self._kept.values()) > max(KEPT_BYTES, found.nbytes):
                self._kept.popitem(last=False)
        return found

    def _encode(self, pixels: np.ndarray) -> Tensor:
        assert self._tower
        own_stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with self._encoding, torch.inference_mode(), own_stream:
            try:
                found = self._tower.encode(upload(pixels, self._device))
            except torch.OutOfMemoryError:
                raise ImageError("it is too large for the GPU's free memory") from None
            if self._stream:
                self._stream.synchronize()
        return found


def images_in(chunk: Chunk) -> list[Image]:
    images = chunk.sequence.job.images
    return [image for image in images if image.start < chunk.end and chunk.start < image.end]
