"""Puts one rank's part of an engine together, from a model's files and the options."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from baton.cache.memory import Memory
from baton.engine.devices import choose_device, choose_dtype, choose_kernels
from baton.engine.grammar import Grammars
from baton.engine.loop import Engine
from baton.engine.rank_runner import RankRunner, RunStep
from baton.engine.runner import Runner
from baton.engine.sizing import Sizes, choose_sizes
from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.models.load import load_model
from baton.options import EngineOptions
from baton.parallel.rank import Rank
from baton.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


class Builder:
    """Its stages are apart because the ranks must agree between them: load, allocate, warm up."""

    def __init__(self, source: ModelSource, options: EngineOptions, rank: Rank) -> None:
        self._source = source
        self._options = options
        self._rank = rank
        self.device = choose_device(options.device)
        self._ops = choose_kernels(self.device)  # to miss them before the weights load

    def load(self) -> Sizes:
        """Read this rank's weights, and say what it has room for beside them."""
        source, start = self._source, time.monotonic()
        log.info("Loading %s onto %s", source.architecture, self.device)
        dtype = choose_dtype(source, self._options.dtype, self.device)
        with self._explaining_memory():
            self._model = load_model(source, self.device, dtype, self._rank)
        log.info("Loaded in %.1f s", time.monotonic() - start)
        return choose_sizes(self._model, source, self._options)

    def allocate_leader(self, sizes: Sizes, tell: Callable[[RunStep], None]) -> Engine:
        """`tell` sends a step to the other ranks."""
        layout = self._model.layout
        with self._explaining_memory():
            runner = Runner(self._model, self._ops, sizes, Grammars(self._source), tell)
        log.info("Room for %d tokens and %d slots", sizes.pages * layout.page_tokens, sizes.slots)
        memory = Memory(layout, sizes.pages, sizes.slots, self._options.enable_prefix_caching)
        scheduler = Scheduler(memory, sizes.seats, sizes.prefill_tokens)
        # A CPU computes a step while it launches it, so there is nothing to overlap with.
        return Engine(scheduler, runner, overlap=self.device.type == "cuda")

    def allocate_follower(self, sizes: Sizes) -> RankRunner:
        with self._explaining_memory():
            return RankRunner(self._model, self._ops, sizes)

    def warm_up(self, runner: RankRunner) -> None:
        """Compile and capture all that serving can need, so that no request waits for it."""
        if self.device.type != "cuda":
            return
        from baton.kernels.cuda.launch import compiling_in_parallel

        log.info("Compiling kernels")
        start = time.monotonic()
        stream = torch.cuda.Stream()  # a graph cannot be captured on the default one
        torch.cuda.synchronize()
        # FlashInfer's import and compiler warn of dozens of deprecations that are not the user's.
        with (
            self._explaining_memory(),
            torch.cuda.stream(stream),
            warnings.catch_warnings(record=True),
        ):
            with compiling_in_parallel():
                runner.rehearse()
            runner.rehearse()
            if isinstance(runner, Runner):
                runner.images.rehearse()
            torch.cuda.synchronize()
            log.info("Compiled in %.1f s", time.monotonic() - start)
            torch.cuda.empty_cache()
            if not self._options.enforce_eager:
                start = time.monotonic()
                runner.capture()
                log.info("Captured CUDA graphs in %.1f s", time.monotonic() - start)
        torch.cuda.synchronize()

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{self._source.options.model} does not fit on {self.device}: free the GPU, put "
                "fewer workers on it, lower --gpu-memory-utilization or "
                "--max-num-batched-tokens, or raise --tensor-parallel-size."
            ) from error
