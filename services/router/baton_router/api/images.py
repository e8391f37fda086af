"""Finds a chat's image files and their sizes in tokens. Decoding them is left to the workers."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

import httpx
from msgspec.structs import replace

from baton.loading.images import ImageError, open_image
from baton.protocol.images import Image
from baton_router.api.body import check_limit
from baton_router.api.documents import from_base64
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.options import ApiOptions
from baton_router.api.served import Served
from baton_router.text.chat import ImagePart
from baton_router.text.prompt import Prompt

FETCH_S = 10.0  # for all of a request's images

T = TypeVar("T")
Detail = Literal["auto", "low", "high", "original"]  # no effect: the model's own limits apply
Downloads = dict[str, bytes]  # files by their URLs


class _NotDownloaded(Exception):
    def __init__(self, parts: list[ImagePart]) -> None:
        self.parts = parts


async def prepare_with_images(
    work: Callable[[Downloads], T], served: Served, exchange: Exchange
) -> T:
    """Work that meets URLs gives up its thread, and starts over once they have been fetched."""
    try:
        return await served.prepare(exchange, partial(work, {}))
    except _NotDownloaded as missing:
        parts = missing.parts
    downloads = await served.fetch_lane.run(partial(_download, parts, served.options))
    size = sum(len(downloads[part.url]) for part in parts)
    exchange.hold(size)
    return await served.body_lanes.of(len(exchange.body) + size).run(partial(work, downloads))


def load_images(parts: list[ImagePart], served: Served, downloads: Downloads) -> list[Image]:
    """Each as an Image whose `start` is not known yet. Call it inside `prepare_with_images`."""
    settings, options = served.source.images, served.options
    if not parts:
        return []
    if settings is None or not (served.prompter and served.prompter.template.image_marker):
        raise ApiError(parts[0].param, "this model is served for text only.")
    check_limit(parts[-1].param, len(parts), "images", options.max_images, "--max-images")
    if not downloads and (remote := [part for part in parts if part.url[:5].lower() != "data:"]):
        raise _NotDownloaded(remote)
    images = []
    for part in parts:
        try:
            data = downloads[part.url] if part.url in downloads else _decode(part.url)
            width, height = open_image(data).size
            if width * height > options.max_image_pixels:
                limit = f"{options.max_image_pixels} (--max-image-pixels)"
                raise ImageError(f"its {width * height} pixels are over the limit of {limit}")
            columns, rows = settings.grid(width, height)
        except ImageError as error:
            raise ApiError(part.param, f"{error}.") from None
        digest = hashlib.sha256(data).digest()
        images.append(Image(0, columns * rows, max(columns, rows), digest, data))
    return images


def place_images(prompt: Prompt, images: list[Image], marker: int, param: str) -> Prompt:
    """The prompt with each `marker` token replaced by all the tokens of its image."""
    marks = [at for at, token in enumerate(prompt.tokens) if token == marker]
    if len(marks) != len(images):
        raise ApiError(param, "the model's chat template does not show every image once.")
    tokens: list[int] = []
    placed, done = [], 0
    for at, image in zip(marks, images, strict=True):
        tokens += prompt.tokens[done:at]
        placed.append(replace(image, start=len(tokens)))
        tokens += image.tokens()
        done = at + 1
    growth = [(at, image.length - 1) for at, image in zip(marks, images, strict=True)]
    hints = tuple(hint + sum(more for at, more in growth if at < hint) for hint in prompt.hints)
    return Prompt(tokens + prompt.tokens[done:], hints, prompt.reasoning, tuple(placed))


def _decode(url: str) -> bytes:
    payload = url.find(",") + 1
    if url[max(payload - 8, 0) : payload].lower() != ";base64,":
        raise ImageError("a data URL must be in base64")
    try:
        return from_base64(url, payload)
    except ValueError:
        raise ImageError("its base64 is malformed") from None


def _download(parts: list[ImagePart], options: ApiOptions) -> Downloads:
    downloads: Downloads = {}
    room, deadline = options.max_body_bytes, time.monotonic() + FETCH_S
    for part in parts:
        try:
            downloads[part.url] = _fetch(part.url, options, room, deadline)
        except ImageError as error:
            raise ApiError(part.param, f"{error}.") from None
        room -= len(downloads[part.url])
    return downloads


def _fetch(text: str, options: ApiOptions, room: int, deadline: float) -> bytes:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise ImageError("it is not a URL") from None
    allowed = {host.lower() for host in options.allowed_media_domains}
    if url.scheme not in ("http", "https") or url.host not in allowed:
        raise ImageError("give a data URL, or one on a host in --allowed-media-domains")
    data, plain = bytearray(), {"accept-encoding": "identity"}
    patience = max(deadline - time.monotonic(), 0.1)
    try:
        # No redirect is followed, since one could lead to any host.
        with httpx.stream("GET", url, headers=plain, timeout=patience) as response:
            if response.status_code != 200:
                raise ImageError(f"its host answered with status {response.status_code}")
            for part in response.iter_raw():
                data += part
                if len(data) > room or time.monotonic() > deadline:
                    raise ImageError("it takes too long to fetch, or is over --max-body-bytes")
    except httpx.HTTPError as error:
        raise ImageError(f"it cannot be fetched ({type(error).__name__})") from None
    return bytes(data)
