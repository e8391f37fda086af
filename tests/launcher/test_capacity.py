import json
import logging

import pytest

from baton.engine.sizing import GIB
from baton.errors import SetupError
from baton.options import ModelOptions
from baton_launcher.capacity import fit_fleet
from baton_launcher.machine import Machine
from benchmarks.shapes import SHAPES
from tests.launcher.local import local_model
from tests.support.hub import MODEL, hub
from tests.support.servers import baton


@pytest.fixture
def workers(tmp_path):
    def workers(shape, *gpus, **fleet):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
        model = ModelOptions(model=str(tmp_path), load_format="dummy")
        machine = Machine(tuple(int(size * GIB) for size in gpus), 64 * GIB, 8, True)
        _, shares = fit_fleet(machine, [local_model(model, **fleet)])
        return [share.name for share in shares]

    return workers


def test_one_card_is_split_only_if_both_copies_have_room(workers, caplog):
    caplog.set_level(logging.INFO)
    assert workers("qwen3.5-4b", 44.4, prefer_split=True) == ["decode-0", "prefill-0"]
    assert workers("qwen3.5-4b", 22, 22, prefer_split=True) == ["decode-0", "prefill-0"]
    assert workers("qwen3.5-4b", 44.4, prefer_split=True, prefill=0) == ["decode-0"]
    assert not caplog.text
    assert workers("qwen3.5-4b", 22, prefer_split=True) == ["decode-0"]
    assert workers("qwen3.5-9b", 39.4, prefer_split=True) == ["decode-0"]
    assert "no room for a prefill worker" in caplog.text


def test_a_prefill_worker_that_was_asked_for_and_cannot_fit_is_refused(workers):
    with pytest.raises(SetupError, match=r"each of 2 workers needs .*--prefill 0"):
        workers("qwen3.5-4b", 22, prefill=1)


@pytest.mark.parametrize("command", ["serve", pytest.param("decode", marks=pytest.mark.thorough)])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_download(command, tmp_path):
    (folder := tmp_path / "model").mkdir()
    config = SHAPES["llama-3.1-8b"] | {"intermediate_size": 1 << 26}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"weights")
    with hub(folder, tmp_path / "cache") as served:
        run = baton(command, MODEL, "--port", 0, "--device", "cpu", env=served.env)
    assert run.returncode == 1 and f"{MODEL} does not fit" in run.stderr
    assert served.downloaded == ["config.json"]


def test_two_models_fit_one_card_once_the_larger_claims_more_of_it(tmp_path):
    def fit(memory):
        models = []
        for shape, own in ("qwen3.5-4b", None), ("qwen3.5-9b", memory):
            (folder := tmp_path / shape).mkdir(exist_ok=True)
            (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
            models.append(local_model(ModelOptions(model=str(folder), load_format="dummy"), own))
        return fit_fleet(Machine((40 * GIB,), 64 * GIB, 8, True), models)[1]

    with pytest.raises(SetupError, match=r"qwen3.5-9b does not fit: .* has 18.0 GiB"):
        fit(None)
    assert len(fit(0.56)) == 2
