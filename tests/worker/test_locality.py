"""On a sysfs made of folders: two sockets, with a GPU behind each of three PCI switches."""

import httpx
import pytest

from baton.worker.hardware import Hardware
from baton.worker.locality import choose_cpus, choose_devices, rdma_objection, transport_objection
from tests.support.servers import baton, free_port, start_worker

ALL_CPUS = set(range(16))
SWITCHES = {
    "a": ("pci0000:10/0000:10:01.0/0000:11:00.0", 0),
    "b": ("pci0000:40/0000:40:01.0/0000:41:00.0", 0),
    "c": ("pci0000:90/0000:90:01.0/0000:91:00.0", 1),
}

without_rdma = pytest.mark.skipif(bool(Hardware().ports()), reason="needs a machine without RDMA")


class Machine(Hardware):
    def __init__(self, root):
        super().__init__(root)
        self.root = root
        self.write("sys/devices/system/cpu/online", "0-15")
        self.write("sys/devices/system/node/node0/cpulist", "0-3,8-11")
        self.write("sys/devices/system/node/node1/cpulist", "4-7,12-15")
        self.write("sys/class/net/eth0/operstate", "up")
        self.write("sys/class/net/eth1/operstate", "down")
        self.gpus = {name: self.find(self.plug(name, f"0000:{name}0:00.0").name) for name in "abc"}

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(target)

    def plug(self, switch, address, numa_node=None):
        bridges, node = SWITCHES[switch]
        device = self.root / "sys/devices" / bridges / address
        self.write(device / "numa_node", node if numa_node is None else numa_node)
        self.link(f"sys/bus/pci/devices/{address}", device)
        return device

    def add_adapter(self, number, switch, state="4: ACTIVE", gigabits=400, allotted=True):
        device = self.plug(switch, f"0000:{switch}{number + 1}:00.0")
        adapter = device / f"infiniband/mlx5_{number}"
        self.write(device / f"infiniband_verbs/uverbs{number}/dev", "231:192")
        self.write(adapter / "ports/1/state", state)
        self.write(adapter / "ports/1/rate", f"{gigabits} Gb/sec (4X NDR)")
        self.write(adapter / "ports/1/link_layer", "InfiniBand")
        self.link(adapter / "device", device)
        self.link(f"sys/class/infiniband/mlx5_{number}", adapter)
        if allotted:
            self.write(f"dev/infiniband/uverbs{number}", "")

    def choice(self, gpu, rdma_only=True):
        return choose_devices(self, self.gpus.get(gpu), rdma_only)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_port_behind_the_same_switch_wins_and_then_one_on_the_same_numa_node(machine):
    machine.add_adapter(0, "c")
    machine.add_adapter(1, "a", gigabits=100)
    assert [machine.choice(gpu) for gpu in "abc"] == ["mlx5_1:1", "mlx5_1:1", "mlx5_0:1"]
    machine.add_adapter(2, "b")
    assert [machine.choice(gpu) for gpu in "abc"] == ["mlx5_1:1", "mlx5_2:1", "mlx5_0:1"]


def test_of_equally_near_ports_all_the_fastest_are_taken(machine):
    for number, gigabits in enumerate((400, 25, 400)):
        machine.add_adapter(number, "a", gigabits=gigabits)
    assert machine.choice("a") == "mlx5_0:1,mlx5_2:1"


def test_a_port_that_is_down_or_another_containers_is_passed_over(machine):
    machine.add_adapter(0, "a", state="1: DOWN")
    machine.add_adapter(1, "a", allotted=False)
    assert machine.choice("a") is None
    assert rdma_objection(machine, {}) == (
        "mlx5_0:1 is DOWN; mlx5_1:1 has no file in /dev/infiniband that this process may use"
    )
    machine.add_adapter(2, "c")
    assert machine.choice("a") == "mlx5_2:1"


def test_tcp_stays_possible_unless_rdma_is_required(machine):
    machine.add_adapter(0, "a")
    assert machine.choice("a", rdma_only=False) == "mlx5_0:1,eth0"
    assert machine.choice(None, rdma_only=False) is None
    assert machine.choice(None, rdma_only=True) == "mlx5_0:1"


def test_a_worker_takes_its_gpus_cores_unless_it_was_given_some(machine):
    assert choose_cpus(machine, machine.gpus["a"], ALL_CPUS) == {0, 1, 2, 3, 8, 9, 10, 11}
    assert choose_cpus(machine, machine.gpus["c"], ALL_CPUS) == {4, 5, 6, 7, 12, 13, 14, 15}
    assert choose_cpus(machine, machine.gpus["c"], {0, 1, 4, 5}) is None
    homeless = machine.find(machine.plug("a", "0000:ff:00.0", numa_node=-1).name)
    assert choose_cpus(machine, homeless, ALL_CPUS) is None
    assert machine.find("0000:ee:00.0") is None


@pytest.mark.parametrize(
    ("variable", "value", "allowed"),
    [
        ("UCX_TLS", "rc,cuda", True),
        ("UCX_TLS", "dc_mlx5,self", True),
        ("UCX_TLS", "srd,cuda", True),
        ("UCX_TLS", "^tcp", True),
        ("UCX_TLS", "tcp,cuda_ipc", False),
        ("UCX_TLS", "^ib", False),
        ("UCX_NET_DEVICES", "eth0,mlx5_0:1", True),
        ("UCX_NET_DEVICES", "lo", False),
    ],
)
def test_settings_that_shut_rdma_out_are_named(machine, variable, value, allowed):
    machine.add_adapter(0, "a")
    objection = rdma_objection(machine, {variable: value})
    assert objection is None if allowed else objection.startswith(f"{variable}={value} ")


@without_rdma
def test_ucx_is_asked_whether_it_opened_a_device():
    assert transport_objection("UCX").startswith("UCX opened no RDMA device")


@without_rdma
def test_without_rdma_a_worker_that_requires_it_stays_unready_and_says_why(qwen_folder):
    reason = "--require-rdma is set, but /sys/class/infiniband lists no adapter."
    port = free_port()
    with start_worker("decode", qwen_folder, "--require-rdma", "--http-port", port) as worker:
        worker.wait_for_output(f"Not ready: {reason}")
        ready = httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False)
        assert (ready.status_code, ready.text) == (503, reason)
        assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200


@without_rdma
def test_with_no_probe_to_say_so_it_exits(qwen_folder):
    done = baton("prefill", qwen_folder, "--require-rdma")
    assert done.returncode == 1
    assert done.stderr.startswith("baton: --require-rdma is set, but ")
