"""What --speculative-config takes, and when a checkpoint's head is used without it."""

import json
from bisect import bisect_left

import pytest
import torch
from safetensors.torch import save_file

from baton.engine.fit import Fit
from baton.engine.sizing import GIB, DeviceMemory
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.loading.speculation import read_speculation
from baton.options import EngineOptions, ModelOptions
from benchmarks.shapes import SHAPES

MTP, NGRAM = {"method": "mtp"}, {"method": "ngram"}
SYNTHETIC = MTP | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
H100 = DeviceMemory(True, 79 * GIB, 79 * GIB)


@pytest.fixture
def source(tmp_path):
    def make(shape="qwen3.5-4b", tensor="mtp.pre_fc_norm_hidden.weight", **options):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
        save_file({tensor: torch.zeros(1)}, tmp_path / "model.safetensors")
        return resolve(ModelOptions(model=str(tmp_path), **options), weights=True)

    return make


def read(source, config, **options):
    return read_speculation(source, EngineOptions(speculative_config=config, **options))


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"method": "eagle3"}, '\'eagle3\' - at method. It takes the method "mtp" or "ngram"'),
        ({"num_speculative_tokens": 3}, "missing required field method"),
        (MTP | {"model": "a/draft"}, "unknown field model"),
        (MTP | {"num_speculative_tokens": 0}, ">= 1 - at num_speculative_tokens"),
        (MTP | {"num_speculative_tokens": 16}, "<= 15 - at num_speculative_tokens"),
        (NGRAM | {"prompt_lookup_max": 65}, "<= 64 - at prompt_lookup_max"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "min is over prompt_lookup_max"),
        (MTP | {"rejection_sample_method": "synthetic"}, "go together"),
        (MTP | {"synthetic_acceptance_length": 2}, "go together"),
        (SYNTHETIC, "wrong replies, and so needs --load-format dummy"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(source, config, error):
    with pytest.raises(SetupError, match=f"--speculative-config: .*{error}"):
        read(source(), config)


def test_the_two_flags_may_not_contradict_each_other(source):
    with pytest.raises(SetupError, match="--no-speculation contradicts"):
        read(source(), MTP, speculation=False)
    assert read(source(), {}, speculation=False) is None


@pytest.mark.parametrize("model", [{"shape": "llama-3.1-8b"}, {"tensor": "lm_head.weight"}])
def test_a_model_without_a_head_is_pointed_to_lookup(source, model):
    with pytest.raises(
        SetupError, match='has no MTP head that Baton can run: use the method "ngram"'
    ):
        read(source(**model), {"method": "qwen3_next_mtp"})
    assert read(source(**model), NGRAM).drafts == 7


@pytest.mark.parametrize(
    ("given", "lengths"),
    [({}, (2, 8)), ({"prompt_lookup_max": 1}, (1, 1)), ({"prompt_lookup_min": 12}, (12, 12))],
)
def test_one_lookup_length_is_enough(source, given, lengths):
    assert read(source(), NGRAM | given).lookup_lengths == lengths


def test_synthetic_acceptance_gives_the_length_that_was_asked_for(source):
    dummy = source(load_format="dummy")
    chance = read(dummy, SYNTHETIC).synthetic_chance
    assert 1 + chance + chance**2 + chance**3 == pytest.approx(2.5)
    with pytest.raises(SetupError, match="at most 2 with so few drafts"):
        read(dummy, SYNTHETIC | {"num_speculative_tokens": 1})


@pytest.mark.parametrize(
    ("model", "memory", "options", "config"),
    [
        ({}, H100, {}, MTP),
        ({}, H100, {"speculative_config": NGRAM}, NGRAM),
        ({}, H100, {"speculation": False}, {}),
        ({}, DeviceMemory(False, 500 * GIB, 500 * GIB), {}, {}),
        ({"load_format": "dummy"}, H100, {}, {}),
        ({"tensor": "lm_head.weight"}, H100, {}, {}),
    ],
    ids=["head", "asked for lookup", "turned off", "CPU", "random weights", "no head"],
)
def test_a_real_head_is_used_by_default_on_a_gpu(source, model, memory, options, config):
    chosen = Fit(source(**model), EngineOptions(**options), memory).with_defaults()
    assert chosen.speculative_config == config


def test_the_default_head_never_costs_a_model_its_place_on_a_card(source):
    model, options = source(), EngineOptions()
    roomy = Fit(model, options, H100)
    sizes = range(10 * GIB, 20 * GIB, GIB // 16)
    least = sizes[bisect_left(sizes, True, key=lambda free: roomy.plan(free=free).fits)]
    tight = Fit(model, options, DeviceMemory(True, H100.total, least))
    assert tight.plan().fits and not tight.with_defaults().speculative_config
