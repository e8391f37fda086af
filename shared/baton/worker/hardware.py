"""What sysfs says about GPUs, RDMA ports and NUMA nodes, and which are nearest each other."""

import os
from dataclasses import dataclass
from pathlib import Path

NVIDIA, DISPLAY = "0x10de", "0x03"  # a PCI vendor, and the class of all its GPUs


@dataclass(frozen=True)
class Place:
    """Where a PCI device is plugged in."""

    bridges: tuple[str, ...]  # its path in sysfs, which follows the PCI tree down to the device
    numa_node: int | None


@dataclass(frozen=True)
class Port:
    name: str  # as UCX_NET_DEVICES takes it: mlx5_0:1
    link_layer: str
    gigabits: float
    place: Place
    problem: str | None  # why this process cannot use it


class Hardware:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def ports(self) -> list[Port]:
        ports = []
        for folder in sorted(self._root.glob("sys/class/infiniband/*/ports/*")):
            adapter = folder.parents[1]
            # A container sees every adapter in sysfs, and has device files only for its own.
            files = [
                self._root / "dev/infiniband" / each.name
                for each in adapter.glob("device/infiniband_verbs/uverbs*")
            ]
            state = _read(folder / "state").rpartition(" ")[2]
            problem = None
            if not any(os.access(file, os.R_OK | os.W_OK) for file in files):
                problem = "has no file in /dev/infiniband that this process may use"
            elif state != "ACTIVE":
                problem = f"is {state or 'in an unknown state'}"
            port = Port(
                name=f"{adapter.name}:{folder.name}",
                link_layer=_read(folder / "link_layer"),
                gigabits=float(_read(folder / "rate").partition(" ")[0] or 0),
                place=self._place(adapter / "device"),
                problem=problem,
            )
            ports.append(port)
        return ports

    def interfaces(self) -> list[str]:
        """Those that are up, for TCP."""
        folders = sorted(self._root.glob("sys/class/net/*"))
        return [each.name for each in folders if _read(each / "operstate") in ("up", "unknown")]

    def find(self, pci_address: str) -> Place | None:
        link = self._root / "sys/bus/pci/devices" / pci_address.lower()
        return self._place(link) if link.exists() else None

    def gpus(self) -> int:
        """All the machine's, even those that this process or container may not use."""
        devices = self._root.glob("sys/bus/pci/devices/*")
        kinds = ((_read(each / "vendor"), _read(each / "class")[:4]) for each in devices)
        return sum(kind == (NVIDIA, DISPLAY) for kind in kinds)

    def cpus(self, numa_node: int | None = None) -> set[int]:
        """Of one node, or all that are online."""
        name = "cpu/online" if numa_node is None else f"node/node{numa_node}/cpulist"
        cpus: set[int] = set()
        for span in filter(None, _read(self._root / "sys/devices/system" / name).split(",")):
            first, _, last = span.partition("-")
            cpus.update(range(int(first), int(last or first) + 1))
        return cpus

    def has_module(self, name: str) -> bool:
        return (self._root / "sys/module" / name).exists()

    def _place(self, link: Path) -> Place:
        node = int(_read(link / "numa_node") or -1)
        return Place(link.resolve().parts, node if node >= 0 else None)


def nearest(ports: list[Port], gpu: Place) -> list[Port]:
    """Behind the same PCI switch, else on the same NUMA node, and of those the fastest."""

    def rank(port: Port) -> tuple[int, bool, float]:
        depths = range(1, len(gpu.bridges))
        shared = sum(port.place.bridges[:depth] == gpu.bridges[:depth] for depth in depths)
        return shared, port.place.numa_node == gpu.numa_node, port.gigabits

    usable = [port for port in ports if not port.problem]
    best = max(map(rank, usable), default=None)
    return [port for port in usable if rank(port) == best]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # some attributes exist, and refuse to be read while a link is down
        return ""
