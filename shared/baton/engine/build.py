"""Puts an engine together from a model's files and the options."""

import importlib
import logging
import time
import warnings
from typing import cast

import torch

from baton.cache.memory import Memory
from baton.engine.grammar import Grammars
from baton.engine.loop import Engine
from baton.engine.runner import Runner
from baton.engine.sizing import choose_sizes
from baton.errors import SetupError
from baton.kernels import reference
from baton.kernels.interface import Kernels
from baton.models.decoder import Decoder
from baton.models.families import FAMILIES
from baton.models.source import ModelSource
from baton.models.weights import Weights
from baton.options import EngineOptions, ModelOptions
from baton.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def build_engine(
    source: ModelSource, wanted: ModelOptions, options: EngineOptions, ops: Kernels | None = None
) -> Engine:
    device = choose_device(options.device)
    on_gpu = device.type == "cuda"
    ops = ops or (_cuda_kernels() if on_gpu else cast(Kernels, reference))
    try:
        model = load_model(source, device, choose_dtype(source, options.dtype, device))
        sizes = choose_sizes(model, source.max_model_len, wanted, options)
        runner = Runner(model, ops, sizes, Grammars(source))
        memory = Memory(model.layout, sizes.pages, sizes.slots, options.enable_prefix_caching)
        log.info(
            "Room for %d tokens and %d slots", sizes.pages * model.layout.page_tokens, sizes.slots
        )
        if on_gpu:
            _warm_up(runner, capture=not options.enforce_eager)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"{wanted.model} does not fit on {device}: free the GPU, put fewer workers on it, "
            "or lower --gpu-memory-utilization or --max-num-batched-tokens."
        ) from error
    # A CPU computes a step while it launches it, so there is nothing to overlap with.
    return Engine(Scheduler(memory, sizes.seats, sizes.prefill_tokens), runner, overlap=on_gpu)


def load_model(source: ModelSource, device: torch.device, dtype: torch.dtype) -> Decoder:
    log.info("Loading %s onto %s", source.architecture, device)
    start = time.monotonic()
    module, _, name = FAMILIES[source.architecture].partition(":")
    family = getattr(importlib.import_module(module), name)
    try:
        model: Decoder = family(source, Weights(source, device, dtype))
    except KeyError as error:
        raise SetupError(f"The model's config.json lacks the field {error}: add it.") from error
    log.info("Loaded in %.1f s", time.monotonic() - start)
    return model


def choose_device(name: str) -> torch.device:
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


def _warm_up(runner: Runner, capture: bool) -> None:
    """Compile and capture all that serving can need, so that no request waits for it."""
    from baton.kernels.cuda.launch import compiling_in_parallel

    log.info("Compiling kernels")
    start = time.monotonic()
    stream = torch.cuda.Stream()  # a graph cannot be captured on the default one
    torch.cuda.synchronize()
    # FlashInfer's import and its compiler warn of dozens of deprecations that are not the user's.
    with torch.cuda.stream(stream), warnings.catch_warnings(record=True):
        with compiling_in_parallel():
            runner.rehearse()
        runner.rehearse()
        runner.images.rehearse()
        torch.cuda.synchronize()
        log.info("Compiled in %.1f s", time.monotonic() - start)
        torch.cuda.empty_cache()
        if capture:
            start = time.monotonic()
            runner.capture()
            log.info("Captured CUDA graphs in %.1f s", time.monotonic() - start)
    torch.cuda.synchronize()


def _cuda_kernels() -> Kernels:
    try:
        return cast(Kernels, importlib.import_module("baton.kernels.cuda"))
    except ModuleNotFoundError as error:
        raise SetupError(
            f"A GPU needs {error.name}: install Baton with its [cuda] extra, or use --device cpu."
        ) from error
