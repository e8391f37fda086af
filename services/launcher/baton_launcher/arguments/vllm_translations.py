"""The flags of `vllm serve` that Baton has in another form.

Each function takes the flag's value and the rest of the line, and returns flags or environment
variables to set. It raises ValueError with what to do instead.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from baton.loading.overrides import merge
from baton_launcher.flags import read_object

Line = Mapping[str, str]
Translation = Callable[[str, Line], dict[str, str]]

_VIDEO_SETTINGS = {"videos_kwargs", "fps", "num_frames", "do_sample_frames"}


def _data_parallel(value: str, line: Line) -> dict[str, str]:
    if not value.isdecimal() or not int(value):
        raise ValueError("Expected int >= 1")
    flags = {} if "--prefill" in line else {"--prefill": "0"}
    degree = line.get("--tensor-parallel-size", "1")
    # vLLM then spreads one copy of the experts over all the GPUs, and a whole one may not fit.
    if line.get("--enable-expert-parallel", "false") != "false" and degree.isdecimal():
        return {"--tensor-parallel-size": str(int(value) * int(degree))} | flags
    if line.get("--decode", value) != value:
        raise ValueError("It is `--decode` here, so give only one of the two")
    return {"--decode": value} | flags


def _image_limit(value: str, _: Line) -> dict[str, str]:
    """Also in the older form, `image=4,video=0`."""
    older = not value.lstrip().startswith("{") and "=" in value
    pairs = (pair.replace(" ", "").partition("=")[::2] for pair in value.split(","))
    images = (dict(pairs) if older else read_object(value)).get("image")
    count = images.get("count") if isinstance(images, dict) else images
    if count is None:
        return {}
    return {"--language-model-only": "true"} if str(count) == "0" else {"--max-images": str(count)}


def _processor_settings(value: str, _: Line) -> dict[str, str]:
    if read_object(value).keys() - _VIDEO_SETTINGS:
        raise ValueError("Put image settings in the preprocessor_config.json of a model's folder")
    return {}


def _override(line: Line, **fields: Any) -> dict[str, str]:
    others = read_object(line.get("--hf-overrides", "{}"))
    return {"--hf-overrides": json.dumps(merge(others, fields))}


def _hub_token(value: str, _: Line) -> dict[str, str]:
    """With no value, it asks for the saved token, which the Hub's library sends anyway."""
    return {} if value.lower() in ("", "true", "false") else {"HF_TOKEN": value}


TRANSLATED: dict[str, tuple[Translation, str]] = {
    "--data-parallel-size": (
        _data_parallel,
        "`--decode N --prefill 0`. With `--enable-expert-parallel`, one worker on all the GPUs",
    ),
    "--limit-mm-per-prompt": (
        _image_limit,
        "`--max-images`, or `--language-model-only` for 0 images. Baton takes no video or audio",
    ),
    "--mm-processor-kwargs": (
        _processor_settings,
        "Settings for video are ignored, and those for images are refused",
    ),
    "--rope-scaling": (
        lambda value, line: _override(line, rope_scaling=read_object(value)),
        "`rope_scaling` in `--hf-overrides`",
    ),
    "--rope-theta": (
        lambda value, line: _override(line, rope_theta=float(value)),
        "`rope_theta` in `--hf-overrides`",
    ),
    "--download-dir": (lambda value, _: {"HF_HUB_CACHE": value}, "`HF_HUB_CACHE`"),
    "--hf-token": (_hub_token, "`HF_TOKEN`"),
}
