"""Chooses the workers that this machine has memory for, before any weights download."""

import logging
from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.engine.sizing import DeviceMemory
from baton.loading.download import resolve_checked
from baton.loading.source import ModelSource
from baton.options import EngineOptions, ModelOptions
from baton_launcher.machine import Machine, Share, divide
from baton_launcher.options import FleetOptions

if TYPE_CHECKING:
    from baton.engine.fit import Fit

log = logging.getLogger(__name__)


def fit_fleet(
    model: ModelOptions, machine: Machine, fleet: FleetOptions, engine: EngineOptions
) -> tuple[ModelSource, list[Share]]:
    """Downloads the model, unless it cannot fit."""
    shares = divide(machine, fleet, engine)
    checked = False

    def check(source: ModelSource) -> None:
        nonlocal shares, checked
        checked = True
        fits = _fits(source, machine, shares, engine)
        if fleet.prefill is None and _shared(shares) and not all(f.plan().roomy for f in fits):
            together = divide(machine, replace(fleet, prefill=0), engine)
            if len(together) < len(shares):
                log.info(
                    "There is no room for a prefill worker's copy of the model: "
                    "decode workers will prefill for themselves"
                )
                shares, fits = together, _fits(source, machine, together, engine)
        for fit in fits:
            fit.require()

    source = resolve_checked(model, check)
    # The check takes seconds, to import torch. A worker that has its device to itself makes its
    # own, but one that shares cannot know that fewer workers would help.
    if not checked and _shared(shares) and not _plainly_fits(source, machine, shares):
        check(source)
    return source, shares


def _shared(shares: list[Share]) -> bool:
    return len({share.engine.device for share in shares}) < len(shares)


def _plainly_fits(source: ModelSource, machine: Machine, shares: list[Share]) -> bool:
    in_float32 = 2 * sum(file.stat().st_size for file in source.weight_files)
    return shares[0].engine.device == "cpu" and in_float32 * len(shares) < machine.memory / 2


def _fits(
    source: ModelSource, machine: Machine, shares: list[Share], engine: EngineOptions
) -> list["Fit"]:
    """One for each size of device and count of workers on it."""
    from baton.engine.fit import Fit

    kinds = set()
    for device, workers in Counter(share.engine.device for share in shares).items():
        if device == "cpu":
            free = machine.memory // engine.tensor_parallel_size
            kinds.add((DeviceMemory(False, machine.memory, free), workers))
        else:
            total = machine.gpus[int(device.removeprefix("cuda:"))]
            kinds.add((DeviceMemory(True, total, total), workers))
    return [Fit(source, engine, memory, workers) for memory, workers in kinds]
