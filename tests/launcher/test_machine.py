import pytest

from baton.errors import SetupError
from baton_launcher.machine import Machine, divide, extend
from tests.launcher.local import local_model


def shares(gpus, device="auto", has_nixl=True, degree=1, **fleet):
    model = local_model("m", None, device, degree, 0.8, **fleet)
    machine = Machine((1 << 36,) * gpus, 1 << 36, 8, has_nixl)
    return [
        (share.name, share.engine.device, share.engine.gpu_memory_utilization, share.threads)
        for share in divide(machine, [model])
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


def places(gpus, *models):
    machine = Machine((1 << 36,) * gpus, 1 << 36, 8, True)
    return {
        share.name: (share.engine.device, round(share.engine.gpu_memory_utilization, 3))
        for share in divide(machine, models)
    }


def test_models_get_a_gpu_each_before_any_gets_a_prefill_worker():
    a, b = local_model("a"), local_model("b")
    assert places(3, a, b) == {"a/decode-0": ("cuda:0", 0.9), "b/decode-0": ("cuda:1", 0.9)}
    assert places(4, a, b)["b/prefill-0"] == ("cuda:3", 0.9)


def test_a_model_over_two_gpus_shares_neither_while_another_is_free():
    found = places(3, local_model("a"), local_model("b", degree=2))
    assert found == {"a/decode-0": ("cuda:2", 0.9), "b/decode-0": ("cuda:0", 0.9)}


def test_a_model_that_claims_a_share_of_a_gpu_leaves_the_rest_to_the_others():
    found = places(1, local_model("a", 0.5, decode=2), local_model("b"), local_model("c"))
    assert [memory for _, memory in found.values()] == [0.25, 0.25, 0.2, 0.2]
    for other in 0.2, None:
        with pytest.raises(SetupError, match="The models on cuda:0 claim"):
            places(1, local_model("a", 0.9), local_model("b", other))


def test_a_further_worker_takes_a_free_gpu_or_the_share_that_a_drained_one_left():
    machine, model = Machine((1 << 36,) * 3, 1 << 36, 8, True), local_model("m")
    first = divide(machine, [model])
    (added,) = extend(machine, [model], first, first, model, ["decode"])
    assert (added.name, added.engine.device) == ("decode-1", "cuda:2")
    with pytest.raises(SetupError, match="room for 1 more workers of m, and not for 2"):
        extend(machine, [model], first, first, model, ["decode", "prefill"])

    machine, model = Machine((1 << 36,), 1 << 36, 8, True), local_model("m", prefill=1)
    first = divide(machine, [model])
    with pytest.raises(SetupError, match="room for 0 more"):
        extend(machine, [model], first, first, model, ["decode"])
    (added,) = extend(machine, [model], first, first[:1], model, ["prefill"])
    assert (added.name, added.engine.gpu_memory_utilization) == ("prefill-1", 0.45)
