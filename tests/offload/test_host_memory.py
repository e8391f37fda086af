import pytest

from baton.errors import SetupError
from baton.offload.sizing import GIB, Claim, Free, free_memory, host_bytes, may_take_unasked
from baton.worker.hardware import Hardware
from tests.support.copies import assert_copies_round_trip


def test_pages_and_a_slot_come_back_to_other_places_and_nothing_else_changes():
    assert_copies_round_trip("cpu", heads=1, pages=40)


@pytest.mark.parametrize(
    ("limit", "statistics", "used"),
    [
        ("memory.max", "memory.stat", "anon 300\nfile 500\nshmem 100\n"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss 1\ntotal_rss 400\n"),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, limit, statistics, used):
    (tmp_path / "memory").mkdir()
    (tmp_path / statistics).write_text(used)
    (tmp_path / limit).write_text("1000\n")
    assert free_memory(tmp_path).container == 600
    (tmp_path / limit).write_text("max\n")
    assert free_memory(tmp_path).container > 2**20


def test_the_default_size_leaves_room_for_other_workers_and_a_size_over_the_limit_is_refused():
    node, one_of_eight = Free(2048 * GIB, 2048 * GIB), Claim(1 / 8, 1)
    assert host_bytes(None, node, one_of_eight, 60 * GIB) == 128 * GIB
    assert host_bytes(None, node, one_of_eight, 10 * GIB) == 40 * GIB
    container = node._replace(container=2 * GIB)
    assert host_bytes(None, container, one_of_eight, 60 * GIB) == 1 * GIB
    assert host_bytes(1.5, container, one_of_eight, 60 * GIB) == 1.5 * GIB
    with pytest.raises(SetupError, match="lower it"):
        host_bytes(2, container, one_of_eight, 60 * GIB)


def test_a_pod_takes_host_memory_unasked_only_under_a_limit(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert may_take_unasked(Free(9, 4)) and not may_take_unasked(Free(9, 9))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    assert may_take_unasked(Free(9, 9))


def test_a_machines_gpus_are_counted_without_their_bridges_and_other_makers_displays(tmp_path):
    h100, geforce = ("0x10de", "0x030200"), ("0x10de", "0x030000")
    nvswitch, console = ("0x10de", "0x068000"), ("0x1a03", "0x030000")
    for number, (vendor, kind) in enumerate([h100, h100, geforce, nvswitch, console]):
        (device := tmp_path / f"sys/bus/pci/devices/0000:0{number}:00.0").mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
    assert Hardware(tmp_path).gpus() == 3
