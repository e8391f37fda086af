"""Shares this machine's devices, memory and cores among workers, without importing torch."""

import logging
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
from msgspec.structs import replace

from baton.engine.prerequisites import require_tools, usable_gpus
from baton.errors import SetupError
from baton.options import EngineOptions
from baton.protocol.messages import Role
from baton_launcher.options import FleetOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    gpus: tuple[int, ...]  # the bytes of each
    memory: int
    cores: int
    has_nixl: bool


@dataclass(frozen=True)
class Share:
    """What one worker gets."""

    name: str
    role: Role
    engine: EngineOptions
    threads: int


def survey(device: str) -> Machine:
    gpus = () if device == "cpu" else usable_gpus()
    if gpus:
        require_tools()
    return Machine(
        gpus=tuple(gpu.memory for gpu in gpus),
        memory=psutil.virtual_memory().total,
        cores=_count_cores(),
        has_nixl=find_spec("nixl") is not None,
    )


def divide(machine: Machine, fleet: FleetOptions, engine: EngineOptions) -> list[Share]:
    """Workers take the devices in turn, decode workers first, and share one evenly."""
    degree = engine.tensor_parallel_size
    devices = _devices(machine, engine.device, degree)
    prefill = fleet.prefill
    if prefill is None:
        prefill = int(fleet.prefer_split or len(devices) > 1)
    if prefill and not machine.has_nixl:
        log.warning(
            "Handoffs need NIXL, which is not installed (it exists for Linux only). "
            "Serving with no prefill workers: decode workers prefill for themselves."
        )
        prefill = 0

    counts: dict[Role, int] = {"decode": fleet.decode, "prefill": prefill}
    workers = [(f"{role}-{n}", role) for role, count in counts.items() for n in range(count)]
    places = [devices[n % len(devices)] for n in range(len(workers))]
    shares = []
    for (name, role), device in zip(workers, places, strict=True):
        memory = engine.gpu_memory_utilization / places.count(device)
        own = replace(engine, device=device, gpu_memory_utilization=memory)
        # Each role gets all the cores, since a lone stream keeps only one role busy at a time.
        shares.append(Share(name, role, own, max(1, machine.cores // counts[role] // degree)))
    return shares


def _devices(machine: Machine, device: str, degree: int) -> list[str]:
    """The first of each group of `degree` GPUs, or the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise SetupError(f"--device {device}: use auto, cpu, cuda or cuda:N.")
    gpus = [f"cuda:{n}" for n in range(len(machine.gpus))]
    if device == "cpu" or (device == "auto" and not gpus):
        return ["cpu"]
    if not gpus:
        raise SetupError(
            f"--device {device}: there is no GPU that torch can use. Use --device cpu."
        )
    if device not in ("auto", "cuda", *gpus):
        raise SetupError(f"--device {device}: the GPUs here are {', '.join(gpus)}.")
    if device in gpus:
        gpus = gpus[gpus.index(device) :][:degree]
    if len(gpus) < degree:
        raise SetupError(
            f"--tensor-parallel-size {degree} needs that many GPUs from {gpus[0]} on, "
            f"and there are {len(gpus)}: lower it."
        )
    return gpus[: len(gpus) - degree + 1 : degree]


def _count_cores() -> int:
    """Physical ones, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))
