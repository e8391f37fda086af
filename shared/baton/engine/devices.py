"""Which devices a worker's options mean, and the dtype and kernels that suit them."""

import importlib
from typing import cast

import torch

from baton.engine.prerequisites import put_ninja_on_path, require_tools, usable_gpus
from baton.errors import SetupError
from baton.kernels import reference
from baton.kernels.interface import Kernels
from baton.loading.source import ModelSource
from baton.options import EngineOptions


def choose_devices(options: EngineOptions) -> list[torch.device]:
    """One for each rank: the GPUs from --device on, or the CPU for all."""
    first, degree = choose_device(options.device), options.tensor_parallel_size
    if first.type == "cpu":
        return [first] * degree
    if first.index + degree > torch.cuda.device_count():
        raise SetupError(
            f"--tensor-parallel-size {degree} needs that many GPUs from {first} on, and there are "
            f"{torch.cuda.device_count() - first.index}: lower it."
        )
    return [torch.device("cuda", first.index + index) for index in range(degree)]


def choose_device(name: str) -> torch.device:
    if name != "cpu":
        usable_gpus()  # which says why, where torch would only fail to see one
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise SetupError(f"--device {name} is not known: use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise SetupError(
            f"There is no {name}, of {torch.cuda.device_count()} GPUs: change --device."
        )
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device


def choose_dtype(source: ModelSource, name: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        name = "float32" if name == "auto" else name
    elif name == "auto":
        config = source.config | source.text_config
        stored = config.get("dtype") or config.get("torch_dtype")
        name = "float16" if stored == "float16" else "bfloat16"
    elif name == "float32":
        raise SetupError("The GPU kernels take 16-bit types: use --dtype bfloat16 or --device cpu.")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_kernels(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return cast(Kernels, reference)
    require_tools()
    put_ninja_on_path()
    try:
        return cast(Kernels, importlib.import_module("baton.kernels.cuda"))
    except ModuleNotFoundError as error:
        raise SetupError(
            f"A GPU needs {error.name}: install Baton with its [cuda] extra, or use --device cpu."
        ) from error
