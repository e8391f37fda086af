"""An image file's size in tokens, and its pixels. No torch: the router uses the first half."""

import io
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from baton.errors import SetupError

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_ASPECT_RATIO = 200
# Those of the processor's class in `transformers`, which the router cannot import without torch.
_DEFAULTS: dict[str, Any] = {
    "size": {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2},
    "resample": Image.Resampling.BICUBIC,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Qwen3.5's own, for a fine-tune that was saved without its processor.
_PUBLISHED: dict[str, Any] = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "image_mean": 0.5,
    "image_std": 0.5,
}


class ImageError(ValueError):
    """The file is no image that the model can take. The message says why."""


@dataclass(frozen=True)
class ImageSettings:
    token: int  # the id that a chat template puts where an image goes
    cell: int  # pixels along the side of one token
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]  # of each colour, where white is 1
    std: tuple[float, ...]
    resample: int = Image.Resampling.BICUBIC

    @classmethod
    def read(cls, config: dict[str, Any], saved: dict[str, Any]) -> Self:
        """`saved` is the image processor's config, or empty if the checkpoint has none."""
        given = {name: value for name, value in saved.items() if value is not None}
        processor, vision = _DEFAULTS | (given or _PUBLISHED), config["vision_config"]
        patch, merge = vision.get("patch_size", 16), vision.get("spatial_merge_size", 2)
        for name, needed in {"do_resize": True, "patch_size": patch, "merge_size": merge}.items():
            if processor.get(name, needed) != needed:
                raise SetupError(
                    f"The model's image settings have {name}={processor[name]}, where it needs "
                    f"{needed}: correct that, or use --language-model-only."
                )
        size = _DEFAULTS["size"] | processor["size"] | processor
        white = 255 * (processor["rescale_factor"] if processor["do_rescale"] else 1)
        mean, std = (
            tuple(
                (np.broadcast_to(value if processor["do_normalize"] else idle, 3) / white).tolist()
            )
            for value, idle in ((processor["image_mean"], 0), (processor["image_std"], 1))
        )
        return cls(
            token=config.get("image_token_id", 248056),
            cell=patch * merge,
            min_pixels=size.get("min_pixels") or size["shortest_edge"],
            max_pixels=size.get("max_pixels") or size["longest_edge"],
            mean=mean,
            std=std,
            resample=processor["resample"],
        )

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """(columns, rows) of tokens: the nearest whole cells, scaled into the limits on area."""
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ImageError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        sides = width, height
        cells = [round(side / self.cell) for side in sides]
        area = cells[0] * cells[1] * self.cell**2
        if area > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            cells = [max(math.floor(side / shrink / self.cell), 1) for side in sides]
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            cells = [math.ceil(side * grow / self.cell) for side in sides]
        return cells[0], cells[1]


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ImageError("it has too many pixels") from None
    except (OSError, ValueError, SyntaxError):
        raise ImageError("it is not a PNG, JPEG or WebP file") from None


def read_pixels(data: bytes, settings: ImageSettings) -> NDArray[np.uint8]:
    """[height, width, 3]: upright, on white where it is transparent, and sized to its grid."""
    image = open_image(data)
    try:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which converting would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        columns, rows = settings.grid(*image.size)
        size = columns * settings.cell, rows * settings.cell
        return np.array(image.convert("RGB").resize(size, settings.resample))
    except Exception as error:  # a decoder may fail in any way on a damaged file
        raise ImageError(f"the file is damaged ({error})") from None
