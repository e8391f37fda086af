"""Nemotron's checkpoints in each form that they come in, and its published shapes."""

import contextlib
import json
import logging
import shutil

import pytest
import torch

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from baton.worker.ranks.messages import HoldAdapter
from benchmarks.shapes import write_shape
from tests.engine.driver import Driver
from tests.engine.test_adapters import LORA, hold
from tests.models.test_saved_checkpoints import assert_served, edit_config, edit_tensors
from tests.support.adapters import adapter_for
from tests.support.reference import assert_matches, load, random_prompt

THOROUGH = pytest.mark.thorough


@pytest.fixture
def folder(nemotron_folder, tmp_path):
    return shutil.copytree(nemotron_folder, tmp_path / "nemotron")


def sized(folder, rank=Rank(), **options):  # noqa: B008
    source = resolve(ModelOptions(model=str(folder), **options), weights=False)
    return load_model(source, torch.device("meta"), torch.bfloat16, rank)


def test_the_published_form_is_served_and_its_draft_head_left_out(folder, nemotron_folder, caplog):
    def published(tensors):
        assert "backbone.layers.1.mixer.experts.7.up_proj.weight" in tensors
        return tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(3)}

    old = {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "rope_theta": 10000}
    old |= {"time_step_limit": [0.0, float("inf")], "num_nextn_predict_layers": 1}
    edit_config(folder, ["layers_block_type", "mtp_layers_block_type"], **old)
    with caplog.at_level(logging.INFO):
        assert_served(edit_tensors(folder, published), nemotron_folder)
    assert "Not loaded: mtp" in caplog.text
    with pytest.raises(SetupError, match="has no MTP head that Baton can run"):
        assert_served(folder, speculative_config={"method": "mtp"})


def test_the_names_in_memory_and_the_older_kinds_of_layer_are_served(folder, nemotron_folder):
    tensors = load(nemotron_folder).state_dict()
    assert {"model.embeddings.weight", "model.layers.1.mixer.experts.up_proj"} <= set(tensors)
    edit_config(folder, layers_block_type=["mamba", "moe", "attention", "mlp"])
    assert_served(edit_tensors(folder, lambda _: tensors), nemotron_folder)


@THOROUGH
def test_a_limit_on_the_time_step_and_weights_that_are_not_renormalized_are_served(folder):
    assert_served(edit_config(folder, time_step_limit=[0.5, 0.9], norm_topk_prob=False))


@pytest.mark.parametrize(
    "field",
    [
        {"mlp_hidden_act": "silu"},
        {"mamba_hidden_act": "relu"},
        {"sliding_window": 64},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_maths_is_refused(folder, field):
    with pytest.raises(SetupError, match=f"{next(iter(field))}=.* is not supported"):
        sized(edit_config(folder, **field))


def write_modelopt_settings(folder, **settings):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder


@pytest.mark.parametrize("algorithm", ["NVFP4", "MIXED_PRECISION"])
def test_nvfp4_is_refused_by_name(folder, algorithm):
    with pytest.raises(SetupError, match=f"quant_algo={algorithm}"):
        sized(write_modelopt_settings(folder, quant_algo=algorithm))


def test_sizes_count_the_layers_that_modelopt_leaves_plain(folder):
    plain = ["backbone.layers.0.mixer.in_proj"]
    model = sized(write_modelopt_settings(folder, quant_algo="FP8", exclude_modules=plain))
    assert [linear.matrix.bits for linear in model.body.layers[0].linears] == [0, 8]


@THOROUGH
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_nanos_shared_expert_runs_in_the_kernels_of_the_others(tmp_path, quantization):
    model = sized(write_shape("nemotron-3-nano", tmp_path), quantization=quantization)
    (stack,) = model.body.layers[1].spec.stacks
    assert (stack.end, stack.down.inputs) == (130, 1856)
    if not quantization:
        assert model.weight_bytes / 2 == pytest.approx(31.6e9, rel=0.005)


@THOROUGH
def test_adapters_on_latent_experts_match_on_two_ranks_that_draft_by_lookup(nemotron_latent_folder):
    """Each rank applies the second latent projection, and its adapter, to its part of the sum."""
    written, prompt = adapter_for(nemotron_latent_folder), random_prompt(600)
    lookup = {"method": "ngram", "prompt_lookup_min": 1}
    driver = Driver(
        nemotron_latent_folder, tensor_parallel_size=2, speculative_config=lookup, **LORA
    )
    with contextlib.closing(driver.group):
        digest = hold(driver, written)
        (held,) = driver.group.call(HoldAdapter(folder=str(written.folder), digest=digest))
        held.result()
        reply = driver.generate(prompt, 40, adapter=digest)
    assert_matches(written.merged, prompt, reply.tokens, reply.logprobs)
    assert driver.scheduler.drafting.drafted


@THOROUGH
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them there")
@pytest.mark.parametrize("family", ["nemotron", "nemotron_latent"])
def test_the_gpu_kernels_serve_it_in_the_interpreter(family, request, monkeypatch):
    cuda = pytest.importorskip("baton.kernels.cuda")
    monkeypatch.setattr("baton.engine.build.choose_kernels", lambda _: cuda)
    folder, prompt = request.getfixturevalue(f"{family}_folder"), random_prompt(6)
    reply = Driver(folder).generate(prompt, 2)
    assert_matches(folder, prompt, reply.tokens, reply.logprobs)
