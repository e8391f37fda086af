"""FlashInfer's Hopper kernels, which nvcc compiles. Where it cannot, Triton's kernels will do."""

import importlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_COMPILING = threading.Lock()


def suits(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] == 9


@cache
def start(build: Callable[..., Any], *arguments: Any) -> None:
    """On a thread, since nvcc needs longer for one kernel than Triton needs for all of its own."""
    with suppress(Exception):  # which the thread reports
        importlib.import_module("flashinfer")  # here, so that two threads do not import it at once
    threading.Thread(target=built, args=(build, *arguments), name="nvcc", daemon=True).start()


def built(build: Callable[..., Any], *arguments: Any) -> Any:
    """What `build` gave the first time, or None if it failed."""
    with _COMPILING:
        return _once(build, *arguments)


@cache
def _once(build: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return build(*arguments)
    except Exception as error:  # a compiler can fail in any way
        reason = str(error).partition("\n")[0]
        log.warning("Long prompts will be slower: FlashInfer needs nvcc and ninja (%s)", reason)
        return None
