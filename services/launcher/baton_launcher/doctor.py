"""`baton doctor`: what this machine has, and how well a fleet's workers reach each other."""

import asyncio
import os
import shutil
from contextlib import aclosing
from importlib import metadata
from pathlib import Path

from baton.errors import SetupError
from baton.fleet import redis
from baton.worker.hardware import Hardware, nearest
from baton_launcher.options import DoctorOptions
from baton_launcher.transfers import TransferError, choose_pairs, meet, transfer

_CACHES = {
    "Triton": ("TRITON_CACHE_DIR", "~/.triton/cache", ""),
    "FlashInfer": ("FLASHINFER_WORKSPACE_BASE", "~", ".cache/flashinfer"),
}


class Report:
    def __init__(self) -> None:
        self.healthy = True

    def say(self, topic: str, text: str, ok: bool = True) -> None:
        self.healthy &= ok
        print(f"{'' if ok else 'FAIL':<5}{topic:<10}{text}", flush=True)


def examine(options: DoctorOptions) -> bool:
    """Prints what it finds. False if anything would keep a fleet from working as asked."""
    report = Report()
    has_fleet = options.redis or options.workers
    if not has_fleet and (options.min_gb_per_s or not options.machine):
        raise SetupError("There is no fleet to test: give --redis or --workers.")
    if options.machine:
        describe_machine(report, Hardware())
    if has_fleet:
        asyncio.run(_try_fleet(report, options))
    return report.healthy


def describe_machine(report: Report, hardware: Hardware) -> None:
    import torch

    from baton.worker.locality import locate, rdma_objection, ucx_objection

    names = "torch", "nixl", "triton", "flashinfer-python"
    report.say("Software", ", ".join(f"{name} {_version(name)}" for name in names))
    ports, gpus = hardware.ports(), torch.cuda.device_count()
    for index in range(gpus):
        gpu = torch.cuda.get_device_properties(index)
        text = f"cuda:{index} is {gpu.name}, sm_{gpu.major}{gpu.minor}, "
        text += f"{gpu.total_memory / 2**30:.0f} GiB"
        if place := locate(hardware, torch.device("cuda", index)):
            near = ", ".join(port.name for port in nearest(ports, place)) or "none"
            text += f", NUMA node {place.numa_node}, nearest RDMA ports: {near}"
        report.say("GPU", text)
    if not gpus:
        report.say("GPU", "none that torch can use")

    for port in ports:
        text = f"{port.name} {port.problem or 'is active'}: {port.link_layer}, "
        report.say("RDMA", text + f"{port.gigabits:g} Gb/s, NUMA node {port.place.numa_node}")
    objection = rdma_objection(hardware, os.environ) or ucx_objection()
    report.say("RDMA", f"not usable: {objection}" if objection else "UCX can use it")
    if gpus and not objection:
        loaded = "is" if hardware.has_module("nvidia_peermem") else "is not"
        report.say("RDMA", f"nvidia_peermem {loaded} loaded; GPUDirect needs it or dma-buf")

    if gpus:
        _describe_kernels(report)
    else:
        report.say("Kernels", "plain torch, with nothing to compile")


def _describe_kernels(report: Report) -> None:
    for name in "triton", "flashinfer-python":
        if _version(name) == "missing":
            report.say("Kernels", f"{name} is missing: install Baton's [cuda] extra", ok=False)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    report.say("Kernels", f"nvcc is {nvcc or 'missing, and FlashInfer needs it'}", ok=bool(nvcc))
    for name, (variable, default, inside) in _CACHES.items():
        folder = Path(os.environ.get(variable, default), inside).expanduser().absolute()
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        writable = os.access(next(f for f in (folder, *folder.parents) if f.exists()), os.W_OK)
        text = f"{name} has {size / 1e6:.0f} MB cached in {folder}"
        report.say("Kernels", text + ("" if writable else ", which is read-only"), ok=writable)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


async def _try_fleet(report: Report, options: DoctorOptions) -> None:
    addresses = set(options.workers)
    if options.redis:
        async with aclosing(redis.watch(options.redis)) as listings:
            listed = await anext(listings)
        text = "does not answer" if listed is None else f"lists {len(listed)} workers"
        report.say("Redis", text, ok=bool(listed))
        addresses |= listed or set()

    workers = []
    for address in sorted(addresses):
        try:
            workers.append(info := await meet(address, options.fleet_token))
        except TransferError as error:
            report.say("Worker", f"{address}: {error}", ok=False)
        else:
            report.say("Worker", f"{info.id} at {address}, revision {info.fingerprint['revision']}")

    pairs = choose_pairs(workers)
    for worker in workers:
        if len(workers) > 1 and not any(worker in pair for pair in pairs):
            report.say("Transfer", f"no peer can take a handoff with {worker.id}", ok=False)
    if len(workers) == 1:
        report.say("Transfer", "there is only one worker, so none is needed")
    for sender, receiver in pairs:
        route = f"{sender.id} to {receiver.id}"
        try:
            done = await transfer(sender, receiver, options.fleet_token, options.tokens)
        except TransferError as error:
            report.say("Transfer", f"{route}: {error}", ok=False)
            continue
        rate = done.size / done.seconds / 1e9
        fast = rate >= options.min_gb_per_s
        text = f"{route}: {done.size / 1e6:.1f} MB at {rate:.3f} GB/s, checksums equal"
        report.say("Transfer", text + ("" if fast else f", under {options.min_gb_per_s:g}"), fast)
