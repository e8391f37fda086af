"""`baton doctor`: what this machine has, and how well a fleet's workers reach each other."""

import asyncio
import os
import random
import shutil
from contextlib import aclosing, closing
from importlib import metadata
from pathlib import Path

from baton.engine.prerequisites import (
    ask_driver,
    driver_problem,
    missing_tools,
    put_ninja_on_path,
    why_cpu,
)
from baton.errors import SetupError
from baton.fleet import redis
from baton.protocol.messages import WorkerInfo
from baton.worker.hardware import Hardware, nearest
from baton_launcher.client import RouterClient
from baton_launcher.options import DoctorOptions
from baton_launcher.transfers import (
    ANSWER_S,
    SAFE_VOCAB,
    TransferError,
    choose_pairs,
    meet,
    transfer,
)

ROLES = "prefill", "decode"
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
    # Only who has the fleet's token may command its workers. `baton serve` keeps its own secret.
    direct = has_fleet or (options.url and options.fleet_token)
    if not (has_fleet or options.url) and (options.min_gb_per_s or not options.machine):
        raise SetupError("There is no fleet to test: give --url, --redis or --workers.")
    if options.min_gb_per_s and not direct:
        raise SetupError("--min-gb-per-s needs the --fleet-token that the fleet was started with.")
    if options.machine:
        describe_machine(report, Hardware(), options.nixl_backend)
    addresses = set(options.workers)
    if options.url:
        router = RouterClient(options.url, options.api_key, options.admin_key, ANSWER_S)
        with closing(router):
            addresses |= _try_router(report, router, options.tokens)
    if direct:
        asyncio.run(_try_fleet(report, options, addresses))
    return report.healthy


def describe_machine(report: Report, hardware: Hardware, backend: str = "UCX") -> None:
    import torch

    from baton.handoff.agent import backend_objection, nixl_available
    from baton.worker.locality import locate, rdma_objection, transport_objection

    names = "torch", "nixl", "triton", "flashinfer-python"
    report.say("Software", ", ".join(f"{name} {_version(name)}" for name in names))
    driver = ask_driver()
    if problem := driver_problem(driver):
        report.say("Driver", problem, ok=False)
    elif driver:
        report.say("Driver", f"runs CUDA {driver.cuda}")
    ports, gpus = hardware.ports(), 0 if problem else torch.cuda.device_count()
    for index in range(gpus):
        gpu = torch.cuda.get_device_properties(index)
        text = f"cuda:{index} is {gpu.name}, sm_{gpu.major}{gpu.minor}, "
        text += f"{gpu.total_memory / 2**30:.0f} GiB"
        if place := locate(hardware, torch.device("cuda", index)):
            near = ", ".join(port.name for port in nearest(ports, place)) or "none"
            text += f", NUMA node {place.numa_node}, nearest RDMA ports: {near}"
        report.say("GPU", text)
    if not gpus:
        report.say("GPU", why_cpu(driver) or "none that torch can use")

    for port in ports:
        text = f"{port.name} {port.problem or 'is active'}: {port.link_layer}, "
        report.say("RDMA", text + f"{port.gigabits:g} Gb/s, NUMA node {port.place.numa_node}")
    if nixl_available():
        objection = backend_objection(backend)
        report.say("NIXL", objection or f"its {backend} backend starts", ok=not objection)
    settings = os.environ if backend == "UCX" else {}
    objection = rdma_objection(hardware, settings) or transport_objection(backend)
    report.say("RDMA", f"not usable: {objection}" if objection else f"{backend} can use it")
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
    for tool in missing_tools():
        report.say("Kernels", f"Triton needs {tool}", ok=False)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    put_ninja_on_path()
    for tool, found in {
        "nvcc": shutil.which("nvcc") or shutil.which("nvcc", path=toolkit),
        "ninja": shutil.which("ninja"),
    }.items():
        report.say("Kernels", f"{tool} is {found or 'missing: long prompts are slower on Hopper'}")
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


def _try_router(report: Report, router: RouterClient, tokens: int) -> set[str]:
    """Sends each model one long prompt, as a client would. Returns its workers' addresses."""
    workers = router.call("/admin/workers")
    report.say("Router", f"{router.url} has {len(workers)} workers", ok=bool(workers))
    for worker in workers:
        unused = worker.get("unused_reason")
        text = f"{worker['id']} at {worker['address']} is {worker['state']}"
        ok = worker["state"] in ("ready", "draining") and not unused
        report.say("Worker", text + (f", and unused: {unused}" if unused else ""), ok)
    names = {worker.get("served_model_name") for worker in workers} - {None}
    for name in sorted(names) or [None]:
        try:
            report.say("Request", _time_request(router, name, tokens))
        except SetupError as error:
            report.say("Request", str(error), ok=False)
    for worker in router.call("/admin/workers"):
        if rate := worker["link_bytes_per_s"]:
            report.say("Transfer", f"{worker['id']} has been sending at {rate / 1e9:.3f} GB/s")
    return {worker["address"] for worker in workers}


def _time_request(router: RouterClient, name: str | None, tokens: int) -> str:
    cards = router.call("/v1/models")["data"]
    model = next((card for card in cards if card["id"] == name), cards[0])
    length = max(min(tokens, (model.get("max_model_len") or tokens + 2) - 2), 1)
    body = {"model": model["id"], "prompt": random.choices(range(SAFE_VOCAB), k=length)}
    body |= {"max_tokens": 2, "ignore_eos": True}  # the second token is the decode worker's
    with router.stream("/v1/completions", body) as response:
        response.read()
    prefill, decode = (response.headers.get(f"x-baton-{role}") for role in ROLES)
    route = f"handed off from {prefill} to" if prefill else "prefilled and decoded on"
    seconds = response.elapsed.total_seconds()
    return f"{length} tokens in {seconds:.2f} s, {route} {decode}, of {model['id']}"


async def _try_fleet(report: Report, options: DoctorOptions, addresses: set[str]) -> None:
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
            hint = "; for `baton serve`, which makes its own, give --url and no token"
            text = f"{address}: {error}{hint if 'token is wrong' in str(error) else ''}"
            report.say("Worker", text, ok=False)
        else:
            report.say("Worker", f"{info.id} at {address}, revision {info.fingerprint['revision']}")

    pairs = choose_pairs(workers)
    for worker in workers:
        if any(worker in pair for pair in pairs):
            continue
        if sum(_may_serve_together(worker, other) for other in workers) == 1:
            report.say("Transfer", f"{worker.id} is its model's only worker, so none is needed")
        else:
            report.say("Transfer", f"no peer can take a handoff with {worker.id}", ok=False)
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


def _may_serve_together(one: WorkerInfo, other: WorkerInfo) -> bool:
    return not (one.names and other.names) or bool(set(one.names) & set(other.names))
