import pytest

from baton.errors import SetupError
from baton.offload import copier
from baton.offload.sizing import GIB, free_memory, host_bytes
from tests.support.copies import assert_copies_round_trip


@pytest.mark.parametrize("batch", [1, 8 << 20])
def test_pages_and_a_slot_come_back_to_other_places_and_nothing_else_changes(monkeypatch, batch):
    monkeypatch.setattr(copier, "BATCH_BYTES", batch)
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
    assert free_memory(tmp_path) == 600
    (tmp_path / limit).write_text("max\n")
    assert free_memory(tmp_path) > 2**20


def test_the_default_size_leaves_room_for_other_workers_and_a_size_over_the_limit_is_refused():
    assert host_bytes(None, 1024 * GIB, 60 * GIB, workers=8) == 32 * GIB
    assert host_bytes(None, 1024 * GIB, 10 * GIB, workers=1) == 40 * GIB
    assert host_bytes(1.5, 2 * GIB, 60 * GIB, workers=8) == 1.5 * GIB
    with pytest.raises(SetupError, match="lower it"):
        host_bytes(2, 2 * GIB, 60 * GIB, workers=8)
