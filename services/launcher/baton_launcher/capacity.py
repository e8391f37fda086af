"""Chooses the workers that this machine has memory for, before any weights download."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.engine.sizing import DeviceMemory
from baton.loading.download import resolve_checked
from baton.loading.source import ModelSource
from baton.parallel.rank import Rank
from baton_launcher.machine import Machine, Share, divide
from baton_launcher.models import LocalModel

if TYPE_CHECKING:
    from baton.engine.fit import Fit

log = logging.getLogger(__name__)


def fit_fleet(
    machine: Machine, models: Sequence[LocalModel]
) -> tuple[list[ModelSource], list[Share]]:
    """Downloads each model, unless it cannot fit."""
    fitted = list(models)
    shares = divide(machine, fitted)

    def fetch(index: int, model: LocalModel) -> ModelSource:
        checked = False

        def check(source: ModelSource) -> None:
            nonlocal shares, checked
            checked = True
            fits = _fits(source, machine, shares, model)
            splits = any(share.role == "prefill" for share in shares if share.model == model.name)
            may_join = splits and model.fleet.prefill is None and _shared(shares)
            if may_join and not all(fit.plan().roomy for fit in fits):
                log.info(
                    "There is no room for a prefill worker's copy of %s: "
                    "decode workers will prefill for themselves",
                    model.name,
                )
                fitted[index] = dataclasses.replace(model, fleet=replace(model.fleet, prefill=0))
                shares = divide(machine, fitted)
                fits = _fits(source, machine, shares, model)
            for fit in fits:
                fit.require()

        source = resolve_checked(model.settings.model, check)
        # The check takes seconds, to import torch. A worker that has its device to itself makes
        # its own, but one that shares cannot know that fewer workers would help.
        if not checked and _shared(shares) and not _plainly_fits(source, machine, shares):
            check(source)
        return source

    sources = [fetch(index, model) for index, model in enumerate(models)]
    return sources, shares


def _shared(shares: list[Share]) -> bool:
    devices = [device for share in shares for device in share.devices]
    return len(set(devices)) < len(devices)


def _plainly_fits(source: ModelSource, machine: Machine, shares: list[Share]) -> bool:
    in_float32 = 2 * sum(file.stat().st_size for file in source.weight_files)
    on_cpu = all(share.engine.device == "cpu" for share in shares)
    return on_cpu and in_float32 * len(shares) < machine.memory / 2


def _fits(
    source: ModelSource, machine: Machine, shares: list[Share], model: LocalModel
) -> list["Fit"]:
    """One for each set of devices' sizes, count of the model's workers there, and their share."""
    from baton.engine.fit import Fit, idle_memory

    def memory_of(device: str, rank: Rank) -> DeviceMemory:
        if device == "cpu":
            return idle_memory(machine.memory, False, rank)
        return idle_memory(machine.gpus[int(device.removeprefix("cuda:"))], True, rank)

    ranks = Rank(0, model.engine.tensor_parallel_size, model.engine.shares()).all()
    own = (share for share in shares if share.model == model.name)
    places = Counter((tuple(each.devices), each.engine.gpu_memory_utilization) for each in own)
    kinds = {
        (tuple(map(memory_of, cycle(devices), ranks)), workers, round(each * workers, 6))
        for (devices, each), workers in places.items()
    }
    return [
        Fit(source, replace(model.engine, gpu_memory_utilization=share), *memories, workers=workers)
        for memories, workers, share in kinds
    ]
