"""--hf-overrides, with the values that model cards give."""

import json
import shutil

import pytest

from baton.errors import SetupError
from baton.loading import source as module
from baton.loading.config import read_config
from baton.loading.overrides import override
from baton.loading.source import resolve
from baton.options import ModelOptions
from tests.support.hub import COMMIT, MODEL

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
LINEAR = {"rope_type": "linear", "factor": 2.0}


def source(model, overrides):
    return resolve(ModelOptions(model=str(model), hf_overrides=overrides), weights=False)


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": YARN}},
        {"rope_parameters": YARN},
        {"rope_scaling": YARN},
        {"rope_scaling": OLD_YARN},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "saved",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": None, "rope_theta": 1e6},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 1e6},
    ],
    ids=str,
)
@pytest.mark.parametrize("nested", [False, True])
def test_yarn_reaches_transformers_in_any_spelling_and_keeps_the_base(overrides, saved, nested):
    changed = override({"text_config": saved} if nested else saved, overrides)
    config = read_config("Qwen3Config", changed["text_config"] if nested else changed)
    assert config.rope_parameters == YARN | {"rope_theta": 1e6}


@pytest.mark.parametrize(
    "saved",
    [
        {"rope_parameters": LINEAR | {"rope_theta": 1e6}},
        {"rope_scaling": LINEAR, "rope_theta": 1e6},
    ],
)
def test_scaling_can_be_removed_and_the_base_changed(saved):
    changed = override(saved, {"rope_scaling": None, "rope_theta": 5e4})
    rope = read_config("Qwen3Config", changed).rope_parameters
    assert (rope["rope_type"], rope["rope_theta"]) == ("default", 5e4)


def test_yarn_lengthens_the_context(qwen_folder):
    assert source(qwen_folder, {}).max_model_len == 16384
    assert source(qwen_folder, {"text_config": {"rope_parameters": YARN}}).max_model_len == 65536


def test_a_key_that_the_config_lacks_is_named(qwen_folder, caplog):
    found = source(qwen_folder, {"max_position_embeddings": 99, "rope_scalling": YARN})
    assert found.max_model_len == 99
    assert len(caplog.records) == 1 and "sets rope_scalling, which" in caplog.text


@pytest.mark.parametrize("overrides", [{"text_config": 1}, {"rope_scaling": "yarn"}])
def test_a_value_that_should_be_an_object_is_refused(qwen_folder, overrides):
    with pytest.raises(SetupError, match="must be a JSON object"):
        source(qwen_folder, overrides)


@pytest.mark.parametrize("from_hub", [False, True])
def test_workers_with_other_overrides_get_another_revision(
    llama_folder, tmp_path, monkeypatch, from_hub
):
    folder = shutil.copytree(llama_folder, tmp_path / COMMIT)
    monkeypatch.setattr(module, "download", lambda *_: folder)
    same = {"vocab_size": json.loads((folder / "config.json").read_text())["vocab_size"]}
    plain, unchanged, yarn, respelled, linear = (
        source(MODEL if from_hub else folder, overrides).revision
        for overrides in (
            *({}, same),
            *({"rope_scaling": YARN}, {"rope_parameters": OLD_YARN}, {"rope_scaling": LINEAR}),
        )
    )
    assert plain == unchanged and yarn == respelled and len({plain, yarn, linear}) == 3
    assert (plain == COMMIT) == from_hub
