"""Puts a worker on the RDMA ports and the cores nearest its GPU, unless the operator chose."""

import logging
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from baton.engine.devices import choose_device
from baton.handoff.agent import TransferError, start_agent
from baton.options import WorkerOptions
from baton.worker.hardware import Hardware, Place, nearest

log = logging.getLogger(__name__)

_RDMA_TRANSPORTS = {"all", "ib", "rc", "dc", "srd"}  # by the part before any underscore


def locate(hardware: Hardware, device: torch.device) -> Place | None:
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the PCI fields
    return hardware.find(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")


def choose_cpus(hardware: Hardware, gpu: Place | None, allowed: set[int]) -> set[int] | None:
    """None to leave them. Fewer `allowed` than exist is a choice: taskset's, or the kubelet's."""
    if gpu is None or gpu.numa_node is None or not allowed >= hardware.cpus():
        return None
    near = hardware.cpus(gpu.numa_node) & allowed
    return near if near and near != allowed else None


def choose_devices(hardware: Hardware, gpu: Place | None, rdma_only: bool) -> str | None:
    """A value for UCX_NET_DEVICES, or None to leave it to UCX."""
    usable = [port for port in hardware.ports() if not port.problem]
    if not usable or not (gpu or rdma_only):
        return None
    names = [port.name for port in (nearest(usable, gpu) if gpu else usable)]
    return ",".join(names if rdma_only else names + hardware.interfaces())


def rdma_objection(hardware: Hardware, environment: Mapping[str, str]) -> str | None:
    """Why UCX would use no RDMA port, as far as can be told without starting it."""
    ports = hardware.ports()
    if not ports:
        return "/sys/class/infiniband lists no adapter"
    usable = [port.name for port in ports if not port.problem]
    if not usable:
        return "; ".join(f"{port.name} {port.problem}" for port in ports)
    devices = environment.get("UCX_NET_DEVICES", "all")
    if devices[:1] != "^" and not {"all", *usable} & set(devices.split(",")):
        return f"UCX_NET_DEVICES={devices} names none of the active ports, {', '.join(usable)}"
    transports = environment.get("UCX_TLS", "all")
    named = {name.partition("_")[0] for name in transports.lstrip("^").split(",")}
    if "ib" in named if transports[:1] == "^" else not named & _RDMA_TRANSPORTS:
        return f"UCX_TLS={transports} allows no RDMA transport"
    return None


def transport_objection(backend: str) -> str | None:
    """Starts the backend, which drops without a word any transport that lacks a library."""
    try:
        _kept_open = start_agent(uuid.uuid4().hex, backend)
    except TransferError as error:
        return str(error)
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(descriptor).startswith("/dev/infiniband/uverbs"):
                return None
    variable = "UCX_LOG_LEVEL" if backend == "UCX" else "FI_LOG_LEVEL"
    return f"{backend} opened no RDMA device: set {variable}=debug to see why"


def bind_to_device(device: str, options: WorkerOptions, hardware: Hardware) -> str | None:
    """Call it before memory is touched or UCX starts. Returns why --require-rdma is not met."""
    gpu = locate(hardware, choose_device(device))
    if gpu and options.numa_bind and (cpus := choose_cpus(hardware, gpu, os.sched_getaffinity(0))):
        log.info("Running on the %d CPUs of NUMA node %d", len(cpus), gpu.numa_node)
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    ucx = options.nixl_backend == "UCX"  # LIBFABRIC finds the nearest ports itself
    settings = os.environ if ucx else {}
    if options.require_rdma and (objection := rdma_objection(hardware, settings)):
        return objection
    chosen = choose_devices(hardware, gpu, options.require_rdma)
    if ucx and chosen and "UCX_NET_DEVICES" not in os.environ:
        log.info("Handing off through %s", chosen)
        os.environ["UCX_NET_DEVICES"] = chosen
    return transport_objection(options.nixl_backend) if options.require_rdma else None
