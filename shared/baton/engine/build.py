"""Puts one rank's part of an engine together, from a model's files and the options."""

import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from baton.cache.memory import Memory
from baton.engine.devices import choose_device, choose_dtype, choose_kernels
from baton.engine.fit import Fit, footprint, measure_memory
from baton.engine.grammar import Grammars
from baton.engine.loop import Engine
from baton.engine.rank_runner import RankRunner, RunStep
from baton.engine.runner import Runner
from baton.engine.sizing import DeviceMemory, Footprint, Sizes
from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.loading.speculation import read_speculation
from baton.models.load import load_model
from baton.options import EngineOptions
from baton.parallel.rank import Rank
from baton.scheduler.drafters import HeadDrafter, Lookup
from baton.scheduler.drafting import Drafting
from baton.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """A rank that has read its weights."""

    footprint: Footprint
    memory: DeviceMemory
    weight_bytes: int


class Builder:
    """Its stages are apart because the ranks must agree between them: load, allocate, warm up."""

    def __init__(self, source: ModelSource, options: EngineOptions, rank: Rank) -> None:
        self._source = source
        self._options = options
        self._rank = rank
        self._speculation = read_speculation(source, options)
        self.device = choose_device(options.device)
        self._ops = choose_kernels(self.device)

    def load(self, others: Iterable[Loaded] = ()) -> Sizes:
        """Read the first rank's weights, and say what it and the others have room for."""
        footprints, memories, weights = zip(self.read(), *others, strict=True)
        self.weight_bytes: int = sum(weights)
        return Fit(self._source, self._options, *memories).require(footprints)

    def read(self) -> Loaded:
        source, options, start = self._source, self._options, time.monotonic()
        log.info("Loading %s onto %s", source.architecture, self.device)
        dtype = choose_dtype(source, options.dtype, self.device)
        with self._explaining_memory():
            self._model = load_model(
                source, self.device, dtype, self._rank, speculation=self._speculation
            )
        log.info("Loaded in %.1f s", time.monotonic() - start)
        loaded = footprint(self._model, source)
        memory = measure_memory(self.device, self._rank.degree, loaded.weights)
        return Loaded(loaded, memory, self._model.weight_bytes)

    def allocate_leader(self, sizes: Sizes, tell: Callable[[RunStep], None]) -> Engine:
        """`tell` sends a step to the other ranks."""
        layout = self._model.layout
        with self._explaining_memory():
            runner = Runner(self._model, self._ops, sizes, Grammars(self._source), tell)
        log.info(
            "Room for %d tokens and %d slots, with %d sequences and %d prompt tokens in a step",
            *(sizes.pages * layout.page_tokens, sizes.slots, sizes.seats, sizes.prefill_tokens),
        )
        if sizes.max_model_len < self._source.max_model_len:
            log.info("Sequences are limited to the %d tokens of the page pool", sizes.max_model_len)
        memory = Memory(layout, sizes.pages, sizes.slots, self._options.enable_prefix_caching)
        scheduler = Scheduler(
            memory,
            sizes.seats,
            sizes.prefill_tokens,
            self._drafting(sizes),
            adapter_places=sizes.adapters,
        )
        # A CPU computes a step while it launches it, so there is nothing to overlap with.
        return Engine(scheduler, runner, overlap=self.device.type == "cuda")

    def _drafting(self, sizes: Sizes) -> Drafting | None:
        if not (config := self._speculation):
            return None
        log.info("Speculating by %s, with up to %d drafts", config.method, config.drafts)
        drafter = HeadDrafter() if config.by_head else Lookup(*config.lookup_lengths)
        budget = sizes.decode_tokens - sizes.seats
        return Drafting(drafter, config.drafts, budget, config.synthetic_chance)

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
                f"{self.device} ran out of memory, though by its size {self._source.options.model} "
                "fits: stop what else has started on it, or lower --gpu-memory-utilization."
            ) from error
