"""Adapters' files, as `peft` writes them: what is read from them, and what is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.loading import adapter as module
from baton.loading.adapter import CONFIG, WEIGHTS, find_adapter, read_adapter
from baton.loading.source import resolve
from baton.loading.tensors import short_name
from baton.models.adapters import AdapterPool
from baton.models.load import load_model
from baton.options import EngineOptions, ModelOptions
from baton.parallel.rank import Rank
from tests.support.adapters import adapter_for, with_adapter, write_adapter

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(adapter_for(llama_folder).folder, tmp_path / "adapter")


def configure(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_bytes()) | fields))


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


def pack(model_folder, adapter, dtype=torch.float32, **options):
    source = resolve(ModelOptions(model=str(model_folder), **options), weights=True)
    model = load_model(source, torch.device("cpu"), dtype, Rank())
    return AdapterPool(model, 1, 8).pack(read_adapter(adapter))


@pytest.mark.parametrize("use_rslora", [False, True])
def test_ranks_and_scales_of_single_modules_are_those_of_peft(llama_folder, tmp_path, use_rslora):
    ranks = {"q_proj": 2, "1.mlp.up_proj": 7}
    alphas = {"^model.layers.0.mlp.down_proj": 20, "self_attn.[kq]_proj": 1}
    model = with_adapter(
        llama_folder, use_rslora=use_rslora, rank_pattern=ranks, alpha_pattern=alphas
    )
    model.save_pretrained(tmp_path)
    theirs = {
        short_name(name): each.get_delta_weight("default")
        for name, each in model.named_modules()
        if hasattr(each, "lora_A")
    }
    ours = {
        name: b @ a * scale for name, (_, a, b, scale) in read_adapter(tmp_path).factors.items()
    }
    assert len(ours) == 14
    torch.testing.assert_close(ours, theirs)


def test_the_digest_follows_what_an_adapter_computes_and_not_how_it_is_saved(folder):
    digest = read_adapter(folder).digest
    configure(folder, lora_dropout=0.1, base_model_name_or_path="other", newer_setting=None)
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding="utf-8-sig")
    rewrite(folder, lambda all: {k.replace(".weight", ".default.weight"): all[k] for k in all})
    assert read_adapter(folder).digest == digest

    configure(folder, lora_alpha=7)
    rescaled = read_adapter(folder).digest

    def nudge(tensors):
        tensors[f"{Q_PROJ}.lora_B.default.weight"][-1, -1] += 1e-3
        return tensors

    rewrite(folder, nudge)
    assert len({digest, rescaled, read_adapter(folder).digest}) == 3


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "the tensor base_model.model.lm_head.weight"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"trainable_token_indices": [1]}, "sets trainable_token_indices"),
        ({"r": 9}, "has rank 9, which is over --max-lora-rank 8"),
    ],
)
def test_what_is_more_than_a_low_rank_sum_is_refused_by_name(llama_folder, tmp_path, config, named):
    with pytest.raises(SetupError, match=named):
        pack(llama_folder, write_adapter(llama_folder, tmp_path, **config))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"newer_setting": 1}, "sets newer_setting"),
        ({"r": 8}, "LoRA of rank 8"),
        ({"r": 0}, r"\$.r"),
        ({"lora_alpha": None}, r"\$.lora_alpha"),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"alpha_pattern": {"(": 1}}, r"the pattern '\('"),
    ],
)
def test_a_config_that_is_wrong_or_not_understood_is_refused(llama_folder, folder, fields, named):
    configure(folder, **fields)
    with pytest.raises(SetupError, match=named):
        pack(llama_folder, folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda all: {}, "has no tensors"),
        (lambda all: {k: all[k] for k in all if k != f"{Q_PROJ}.lora_B.weight"}, "only lora_A"),
        (lambda all: {k: all[k][:0, 0].clone() for k in all}, r"the shapes \[0\]"),  # from ZeRO-3
        (lambda all: {k: (all[k] * 99).char() for k in all}, "is quantized"),
        (lambda all: {k: all[k] * 1e6 for k in all}, "not finite in torch.float16"),
        (lambda all: {k.replace("s.1.", "s.2."): all[k] for k in all}, "adapts model.layers.2"),
    ],
)
def test_damaged_tensors_are_refused(llama_folder, folder, change, named):
    rewrite(folder, change)
    with pytest.raises(SetupError, match=named):
        pack(llama_folder, folder, torch.float16)


def test_a_file_that_is_missing_cut_short_or_too_large_is_named(folder):
    with pytest.raises(SetupError, match="is a file: give the folder"):
        find_adapter(str(folder / WEIGHTS))
    with pytest.raises(SetupError, match="There is no folder"):
        find_adapter(str(folder / "absent"))
    with pytest.raises(SetupError, match="too much for this model"):
        read_adapter(folder, most_bytes=1000)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(SetupError, match=r"Cannot read .*copy it again"):
        read_adapter(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(SetupError, match="needs safetensors"):
        read_adapter(folder)
    (folder / CONFIG).unlink()
    with pytest.raises(SetupError, match=f"has no {CONFIG}"):
        read_adapter(folder)


def test_a_hub_id_comes_with_the_commit_that_later_workers_must_take(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "download", lambda _, commit, __: tmp_path / (commit or "newest"))
    assert find_adapter("team/adapter") == (tmp_path / "newest", "newest")
    assert find_adapter("team/adapter", "older") == (tmp_path / "older", "older")


def test_an_adapter_of_another_model_is_refused(qwen3_folder, folder):
    with pytest.raises(SetupError, match=r"q_proj is for a matrix of \[64, 64\].*another model"):
        pack(qwen3_folder, folder)


def test_adapted_routed_experts_are_refused(qwen3_moe_folder, tmp_path):
    write_adapter(qwen3_moe_folder, tmp_path, target_parameters=["experts.down_proj"])
    with pytest.raises(SetupError, match="adapts the routed experts"):
        read_adapter(tmp_path)


def test_a_vision_tower_counts_only_if_it_is_loaded_and_was_trained(qwen_folder, tmp_path):
    write_adapter(qwen_folder, tmp_path, target_modules="all-linear")
    with pytest.raises(SetupError, match=r"adapts the vision tower.*--language-model-only"):
        pack(qwen_folder, tmp_path)
    text_alone = pack(qwen_folder, tmp_path, language_model_only=True)
    rewrite(tmp_path, lambda all: {k: all[k] * ("visual" not in k or "_A" in k) for k in all})
    assert torch.equal(pack(qwen_folder, tmp_path).weights, text_alone.weights)


def test_both_of_vllms_ways_to_name_an_adapter_are_read():
    modules = "a=./x=1", '{"name": "b", "path": "org/b", "base_model_name": "m"}', "a=./x=1"
    options = EngineOptions(enable_lora=True, lora_modules=modules)
    assert options.adapters() == {"a": "./x=1", "b": "org/b"}


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        (("./a",), "give NAME=PATH"),
        (('{"name": "a=b"}',), "give NAME=PATH"),
        (("a=1", "a=2"), "two paths for a"),
        (("a=1",), "needs --enable-lora"),
    ],
)
def test_a_slip_in_lora_modules_is_named(modules, named):
    with pytest.raises(ValueError, match=named):
        EngineOptions(lora_modules=modules)
