"""Checkpoints as training tools save them are served as by `transformers`, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import ModelOptions
from tests.engine.driver import Driver
from tests.support.checkpoints import build_llama, build_qwen, build_qwen3
from tests.support.reference import assert_matches, random_prompt

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def copy(request, tmp_path):
    def make(family):
        return shutil.copytree(request.getfixturevalue(f"{family}_folder"), tmp_path / family)

    return make


def edit_config(folder, drop=(), **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    kept = {name: value for name, value in config.items() if name not in drop}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    save_file(tensors, path, {"format": "pt"})
    return folder


def assert_served(folder, like=None, **options):
    """As `transformers` answers from `like`, or else from the folder itself."""
    driver, prompt = Driver(folder, **options), random_prompt(70)
    reply = driver.generate(prompt, 4)
    assert_matches(like or folder, prompt, reply.tokens, reply.logprobs)
    return driver.engine.runner.model


def test_a_saved_head_wins_over_a_config_that_says_tied(copy):
    assert_served(edit_config(copy("llama"), tie_word_embeddings=True))


def test_a_saved_copy_of_a_tied_head_takes_no_memory(copy, qwen_folder):
    def add_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.language_model.embed_tokens.weight"]}

    embedding = assert_served(edit_tensors(copy("qwen"), add_head), qwen_folder).embedding
    assert embedding.nbytes == embedding.table.nbytes


def test_tied_weights_may_be_saved_as_the_head_alone(copy, qwen_folder):
    def only_head(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.language_model.embed_tokens.weight")
        return tensors

    assert_served(edit_tensors(copy("qwen"), only_head), qwen_folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.language_model.", "model."),
        ("model.language_model.", "language_model.model."),
        ("model.language_model.", "model.language_model.language_model.language_model."),
        ("model.visual.", "model.language_model.visual."),
        ("model.visual.", "visual."),
        ("model.language_model.", "_orig_mod.model.language_model."),
        ("model.language_model.", "base_model.model.model.language_model."),
        (".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_tensors_are_found_under_other_prefixes(copy, qwen_folder, old, new):
    def rename(tensors):
        return {name.replace(old, new): tensor for name, tensor in tensors.items()}

    assert assert_served(edit_tensors(copy("qwen"), rename), qwen_folder).vision


@pytest.mark.parametrize("family", ["qwen_moe", "granite_moe"])
def test_experts_may_be_saved_under_the_names_that_they_have_in_memory(copy, family, request):
    from tests.support.reference import load

    original = request.getfixturevalue(f"{family}_folder")
    folder = edit_tensors(copy(family), lambda _: load(original).state_dict())
    assert any(name.endswith("experts.gate_up_proj") for name in load(original).state_dict())
    assert_served(folder, original)


def test_a_draft_head_a_value_head_and_old_buffers_are_left_out(copy, llama_folder):
    names = "mtp.fc.weight", "v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    extra = {name: torch.ones(3) for name in names}
    assert_served(edit_tensors(copy("llama"), lambda tensors: tensors | extra), llama_folder)


def test_a_single_file_wins_over_an_index_that_an_earlier_save_left(tmp_path):
    folder = build_llama(tmp_path / "model", sharded=True, seed=1)
    newer = build_llama(tmp_path / "newer", seed=2)
    shutil.copy(newer / "model.safetensors", folder)
    assert_served(folder, newer)


@pytest.mark.parametrize(
    "fields",
    [{"architectures": ["FSDPLlamaForCausalLM"]}, {"drop": ["architectures"]}],
    ids=["fsdp", "unnamed"],
)
def test_the_model_type_identifies_a_model_whose_class_is_misnamed(copy, llama_folder, fields):
    assert_served(edit_config(copy("llama"), **fields), llama_folder)


def test_keys_that_are_left_out_have_the_defaults_of_transformers(copy):
    # Bamba's epsilon is 1e-5, which shows beside embeddings this small.
    def shrink(tensors):
        return tensors | {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"] / 100}

    drop = "rms_norm_eps", "mamba_d_conv", "mamba_expand", "rope_parameters", "mamba_d_head"
    assert_served(edit_tensors(edit_config(copy("bamba"), drop), shrink))


@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        {"type": "yarn", "factor": 2.0, "beta_fast": 4, "attention_factor": 1.5},
        {"type": "linear", "factor": 2.0},
        {"type": "dynamic", "factor": 2.0},
    ],
    ids=str,
)
def test_rope_scaling_is_that_of_transformers(copy, scaling):
    assert_served(edit_config(copy("llama"), rope_scaling=scaling))


def test_yarn_scales_only_the_part_of_a_head_that_turns(tmp_path):
    rope = YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    assert_served(build_qwen(tmp_path, rope_parameters=rope))


def test_yarn_lengthens_the_context_as_model_cards_expect(copy):
    folder = edit_config(copy("llama"), max_position_embeddings=40, rope_scaling=YARN)
    assert resolve(ModelOptions(model=str(folder)), weights=False).max_model_len == 128
    assert_served(folder)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({f"{UP}.extra_scale": torch.ones(())}, f"has the tensor {UP}.extra_scale"),
        ({f"{UP}.bias": torch.ones(128)}, f"has the tensor {UP}.bias"),
        ({f"{UP}.lora_A.weight": torch.ones(4, 64)}, f"has the tensor {UP}.lora_A.weight"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "tensor model.layers.2.input"),
        ({"lm_head.bias": torch.ones(2048)}, "has the tensor lm_head.bias"),
        ({f"{UP}.weight": torch.ones(128, 64, dtype=torch.int8)}, f"{UP}.weight is stored as I8"),
        ({f"{UP}.weight": torch.ones(128, 64).to(torch.float8_e5m2)}, "is stored as F8_E5M2"),
        ({f"{UP}.weight": torch.ones(128, 32)}, f"{UP}.weight has shape"),
        ({f"module.{UP}.weight": torch.ones(128, 64)}, "has two tensors for one place"),
    ],
)
def test_a_tensor_that_would_be_ignored_or_misread_stops_the_start(copy, added, message):
    with pytest.raises(SetupError, match=message):
        Driver(edit_tensors(copy("llama"), lambda tensors: tensors | added))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act=gelu is not supported"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "RoPE scaling 'proportional'"),
        ({"model_type": "mistral"}, "its model_type is mistral"),
        ({"hidden_size": "wide"}, "cannot read the model's config.json.*hidden_size"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ],
)
def test_a_config_that_changes_the_maths_in_another_way_is_refused(copy, fields, message):
    with pytest.raises(SetupError, match=message):
        Driver(edit_config(copy("llama"), **fields))


def test_a_sliding_window_is_refused(tmp_path):
    with pytest.raises(SetupError, match="sliding_window=16"):
        Driver(build_qwen3(tmp_path, use_sliding_window=True, sliding_window=16))


def test_an_adapter_by_itself_is_called_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="is a LoRA adapter: serve its base model"):
        Driver(tmp_path)
