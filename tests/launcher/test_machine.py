import pytest

from baton.errors import SetupError
from baton.options import EngineOptions
from baton_launcher.machine import Machine, divide
from baton_launcher.options import FleetOptions


def shares(gpus, device="auto", has_nixl=True, degree=1, **fleet):
    engine = EngineOptions(device=device, gpu_memory_utilization=0.8, tensor_parallel_size=degree)
    machine = Machine((1 << 36,) * gpus, 1 << 36, 8, has_nixl)
    return [
        (share.name, share.engine.device, share.engine.gpu_memory_utilization, share.threads)
        for share in divide(machine, FleetOptions(**fleet), engine)
    ]


def test_the_default_is_split_only_with_two_gpus_or_more():
    assert shares(0) == [("decode-0", "cpu", 0.8, 8)]
    assert shares(1) == [("decode-0", "cuda:0", 0.8, 8)]
    assert shares(2) == [("decode-0", "cuda:0", 0.8, 8), ("prefill-0", "cuda:1", 0.8, 8)]
    assert shares(2, "cuda:1") == [("decode-0", "cuda:1", 0.8, 8)]


def test_workers_on_one_device_share_its_memory():
    assert shares(2, prefill=1, decode=2) == [
        ("decode-0", "cuda:0", 0.4, 4),
        ("decode-1", "cuda:1", 0.8, 4),
        ("prefill-0", "cuda:0", 0.4, 8),
    ]
    assert shares(2, "cpu", prefill=1) == [
        ("decode-0", "cpu", 0.4, 8),
        ("prefill-0", "cpu", 0.4, 8),
    ]


def test_each_worker_gets_as_many_gpus_as_its_degree():
    assert shares(3, degree=2) == [("decode-0", "cuda:0", 0.8, 4)]
    assert shares(5, degree=2) == [("decode-0", "cuda:0", 0.8, 4), ("prefill-0", "cuda:2", 0.8, 4)]
    assert shares(8, "cuda:3", degree=4) == [("decode-0", "cuda:3", 0.8, 2)]
    with pytest.raises(SetupError, match="2 needs that many GPUs from cuda:3 on, and there are 1"):
        shares(4, "cuda:3", degree=2)


def test_every_worker_gets_a_thread_when_cores_are_few():
    assert {threads for *_, threads in shares(0, prefill=9, decode=9)} == {1}


def test_without_nixl_the_fleet_is_colocated_and_says_why(caplog):
    assert shares(0, has_nixl=False, prefill=1) == [("decode-0", "cpu", 0.8, 8)]
    assert "NIXL, which is not installed" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [(0, "cuda", "no GPU"), (2, "cuda:2", "cuda:0, cuda:1"), (1, "gpu", "use auto, cpu")],
)
def test_a_device_that_is_not_there_is_refused(gpus, device, message):
    with pytest.raises(SetupError, match=f"--device {device}: .*{message}"):
        shares(gpus, device)
