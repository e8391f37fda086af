"""Shares this machine's devices, memory and cores among workers, without importing torch."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from baton.engine.prerequisites import require_tools, usable_gpus
from baton.errors import SetupError
from baton.options import EngineOptions
from baton.protocol.messages import Role
from baton_launcher.models import LocalModel

log = logging.getLogger(__name__)

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Machine:
    gpus: tuple[int, ...]  # the bytes of each
    memory: int
    cores: int
    has_nixl: bool


class Share(Struct, frozen=True):
    """What one worker gets."""

    model: str  # its first name
    name: str
    role: Role
    engine: EngineOptions
    threads: int

    @property
    def devices(self) -> list[str]:
        return _span(self.engine.device, self.engine.tensor_parallel_size)


def survey(*devices: str) -> Machine:
    gpus = () if set(devices) == {"cpu"} else usable_gpus()
    if gpus:
        require_tools()
    return Machine(
        gpus=tuple(gpu.memory for gpu in gpus),
        memory=psutil.virtual_memory().total,
        cores=_count_cores(),
        has_nixl=find_spec("nixl") is not None,
    )


def divide(machine: Machine, models: Sequence[LocalModel]) -> list[Share]:
    """Each worker takes the device that has the fewest so far: decode and wide workers first."""
    counts = {model.name: _counts(machine, model, len(models)) for model in models}
    placed: list[tuple[LocalModel, Role, int, list[str]]] = []
    users: dict[str, list[LocalModel]] = {}  # of each device, once for each of their workers
    for role in "decode", "prefill":
        for model in sorted(models, key=lambda model: -model.engine.tensor_parallel_size):
            for number in range(counts[model.name][role]):
                span = min(
                    _spans(machine, model.engine),
                    key=lambda span: max(len(users.get(device, ())) for device in span),
                )
                for device in span:
                    users.setdefault(device, []).append(model)
                placed.append((model, role, number, span))

    roles = Counter(role for _, role, _, _ in placed)
    shares = []
    for model, role, number, span in placed:
        memory = min(_memory(model, device, users[device]) for device in span)
        engine = replace(model.engine, device=span[0], gpu_memory_utilization=memory)
        name = _name(model, models, role, number)
        shares.append(Share(model.name, name, role, engine, _threads(machine, engine, roles[role])))
    return shares


def extend(
    machine: Machine,
    models: Sequence[LocalModel],
    history: Sequence[Share],
    held: Sequence[Share],
    model: LocalModel,
    roles: Sequence[Role],
) -> list[Share]:
    """Shares for more workers. `history` has all that were given out, and `held` those in use.

    A running worker gives no GPU memory back, so a new one needs as much left free as the least
    that one of its model's workers has had.
    """
    if "prefill" in roles and not machine.has_nixl:
        raise SetupError("A prefill worker needs NIXL, which is not installed.")
    own = [share for share in history if share.model == model.name]
    least = min(share.engine.gpu_memory_utilization for share in own)
    # Models that claim their own shares may go beyond the common limit together.
    claimed = min(sum(each.memory or 0 for each in models), 1)
    limit = max(model.engine.gpu_memory_utilization, claimed)
    shares: list[Share] = []

    def free(span: list[str]) -> float:
        others = [*held, *shares]
        return limit - max(
            sum(share.engine.gpu_memory_utilization for share in others if device in share.devices)
            for device in span
        )

    for role in roles:
        span = max(_spans(machine, model.engine), key=free)
        if span != ["cpu"] and free(span) < least - _ROUNDING:
            raise SetupError(
                f"The GPUs have room for {len(shares)} more workers of {model.name}, and not for "
                f"{len(roles)}. Drain another worker first, or keep the total and change the split."
            )
        engine = replace(model.engine, device=span[0], gpu_memory_utilization=least)
        name = _name(model, models, role, sum(share.role == role for share in own + shares))
        in_role = sum(share.role == role for share in held) + roles.count(role)
        shares.append(Share(model.name, name, role, engine, _threads(machine, engine, in_role)))
    return shares


def _counts(machine: Machine, model: LocalModel, models: int) -> dict[Role, int]:
    prefill = model.fleet.prefill
    if prefill is None:
        prefill = int(model.fleet.prefer_split or len(_spans(machine, model.engine)) >= 2 * models)
    if prefill and not machine.has_nixl:
        log.warning(
            "Handoffs need NIXL, which is not installed (it exists for Linux only). "
            "Serving with no prefill workers: decode workers prefill for themselves."
        )
        prefill = 0
    return {"decode": model.fleet.decode, "prefill": prefill}


def _memory(model: LocalModel, device: str, users: list[LocalModel]) -> float:
    """A model's own share is split among its workers there. The others split what is left."""
    claimed = sum({each.name: each.memory or 0 for each in users}.values())
    left = model.engine.gpu_memory_utilization - claimed
    if claimed > 1 + _ROUNDING or (model.memory is None and left < _ROUNDING):
        raise SetupError(
            f"The models on {device} claim {claimed:.2f} of its memory, which leaves too little "
            f"for {model.name}: lower their gpu-memory-utilization."
        )
    if model.memory is not None:
        return model.memory / users.count(model)
    return left / sum(each.memory is None for each in users)


def _name(model: LocalModel, models: Sequence[LocalModel], role: Role, number: int) -> str:
    return f"{model.name}/{role}-{number}" if len(models) > 1 else f"{role}-{number}"


def _threads(machine: Machine, engine: EngineOptions, in_role: int) -> int:
    """Each role gets all the cores, since a lone stream keeps only one role busy at a time."""
    return max(1, machine.cores // in_role // engine.tensor_parallel_size)


def _spans(machine: Machine, engine: EngineOptions) -> list[list[str]]:
    degree = engine.tensor_parallel_size
    return [_span(first, degree) for first in _devices(machine, engine.device, degree)]


def _span(first: str, degree: int) -> list[str]:
    if first == "cpu":
        return [first]
    return [f"cuda:{int(first.removeprefix('cuda:')) + rank}" for rank in range(degree)]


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
