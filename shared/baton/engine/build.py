"""Puts an engine together from a model's files and the options."""

import importlib
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import cast

import torch
from msgspec.structs import replace

from baton.cache.memory import Memory
from baton.engine.backbone import Backbone
from baton.engine.grammar import Grammars
from baton.engine.loop import Engine
from baton.engine.runner import Runner
from baton.engine.sizing import Sizes, choose_sizes
from baton.errors import SetupError
from baton.kernels import reference
from baton.kernels.interface import Kernels
from baton.loading.architectures import FAMILIES
from baton.loading.source import ModelSource
from baton.models.decoder import Decoder
from baton.models.weights import Weights
from baton.options import EngineOptions, ModelOptions, WorkerOptions
from baton.parallel.crew import Crew
from baton.parallel.kernels import ParallelKernels
from baton.parallel.messages import Allocate, Join, Load
from baton.parallel.rank import Rank
from baton.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def build_engine(
    source: ModelSource,
    wanted: ModelOptions,
    options: EngineOptions,
    crew: Crew | None = None,
    worker: WorkerOptions | None = None,
) -> Engine:
    """With `worker`, the other ranks also pick the ports and cores nearest their devices."""
    devices = choose_devices(options)
    device, crew = devices[0], crew or Crew(len(devices))
    same_weights = replace(
        wanted, model=str(source.folder), revision=None, language_model_only=True
    )
    loading = [
        follower.ask(Load(rank, same_weights, replace(options, device=str(own)), worker), Sizes)
        for follower, rank, own in zip(
            crew.followers, crew.rank.all()[1:], devices[1:], strict=True
        )
    ]
    with explaining_memory(wanted, device):
        model, sizes = load(source, wanted, options, crew.rank)
        for other in loading:
            sizes = Sizes(*map(min, astuple(sizes), astuple(other.result())))
        runner = Runner(model, kernels_for(model), sizes, Grammars(source), crew)
        for allocated in crew.ask(Allocate(sizes)):
            allocated.result()
        memory = Memory(model.layout, sizes.pages, sizes.slots, options.enable_prefix_caching)
        log.info(
            "Room for %d tokens and %d slots", sizes.pages * model.layout.page_tokens, sizes.slots
        )
        # NCCL takes only ranks that each have a GPU to themselves.
        backend = "nccl" if len(set(devices)) == len(devices) else "gloo"
        if joining := crew.ask(Join(backend)):
            crew.join(backend, device)
        warm_up(runner, options)
    for joined in joining:
        joined.result()
    # A CPU computes a step while it launches it, so there is nothing to overlap with.
    scheduler = Scheduler(memory, sizes.seats, sizes.prefill_tokens)
    return Engine(scheduler, runner, overlap=device.type == "cuda")


def load(
    source: ModelSource, wanted: ModelOptions, options: EngineOptions, rank: Rank
) -> tuple[Decoder, Sizes]:
    """One rank's weights, and what it has room for beside them."""
    device = choose_device(options.device)
    if device.type == "cuda":
        _cuda_kernels()  # to miss them before the weights load, and not after
    log.info("Loading %s onto %s", source.architecture, device)
    start = time.monotonic()
    module, _, name = FAMILIES[source.architecture].partition(":")
    family = getattr(importlib.import_module(module), name)
    weights = Weights(source, device, choose_dtype(source, options.dtype, device), rank)
    try:
        model: Decoder = family(source, weights)
    except KeyError as error:
        raise SetupError(f"The model's config.json lacks the field {error}: add it.") from error
    log.info("Loaded in %.1f s", time.monotonic() - start)
    return model, choose_sizes(model, source.max_model_len, wanted, options)


def kernels_for(model: Decoder) -> Kernels:
    ops = _cuda_kernels() if model.embedding.is_cuda else cast(Kernels, reference)
    return cast(Kernels, ParallelKernels(ops, model.rank)) if model.rank.degree > 1 else ops


@contextmanager
def explaining_memory(wanted: ModelOptions, device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"{wanted.model} does not fit on {device}: free the GPU, put fewer workers on it, "
            "lower --gpu-memory-utilization or --max-num-batched-tokens, "
            "or raise --tensor-parallel-size."
        ) from error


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


def warm_up(runner: Backbone, options: EngineOptions) -> None:
    """Compile and capture all that serving can need, so that no request waits for it."""
    if runner.device.type != "cuda":
        return
    from baton.kernels.cuda.attend_long import start_compiling
    from baton.kernels.cuda.launch import compiling_in_parallel

    log.info("Compiling kernels")
    start = time.monotonic()
    stream = torch.cuda.Stream()  # a graph cannot be captured on the default one
    torch.cuda.synchronize()
    # FlashInfer's import and its compiler warn of dozens of deprecations that are not the user's.
    with torch.cuda.stream(stream), warnings.catch_warnings(record=True):
        start_compiling(runner.pools.views["keys"])
        with compiling_in_parallel():
            runner.rehearse()
        runner.rehearse()
        if isinstance(runner, Runner):
            runner.images.rehearse()
        torch.cuda.synchronize()
        log.info("Compiled in %.1f s", time.monotonic() - start)
        torch.cuda.empty_cache()
        if not options.enforce_eager:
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
