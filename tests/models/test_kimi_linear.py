"""What is Kimi Linear's own. The tests that take every family also take this one."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.kernels import reference as kernels
from baton.loading.source import resolve
from baton.loading.speculation import SpeculativeConfig
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.support import reference
from tests.support.adapters import adapter_for
from tests.support.kimi import build_kimi
from tests.support.quantized import INT4_ARGS, write_block_fp8, write_compressed
from tests.support.reference import assert_matches, logprobs_in, random_prompt

THOROUGH = pytest.mark.thorough
PROMPT = random_prompt(90)
CPU, META = torch.device("cpu"), torch.device("meta")


def assert_answers_as(folder, model_folder, **options):
    reply = Driver(folder, **options).generate(PROMPT, 20)
    assert_matches(model_folder, PROMPT, reply.tokens, reply.logprobs)


def with_config(folder, target, change):
    """Without weights."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    path = target / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return ModelOptions(model=str(target))


def merged(extra, config):
    kda = config["linear_attn_config"] | extra.get("linear_attn_config", {})
    return config | extra | {"linear_attn_config": kda}


def test_checkpoints_inside_one_chunk_resume_exactly_under_decays_that_could_overflow(
    kimi_folder, monkeypatch
):
    strongest, delta_net = [], kernels.delta_net

    def watch(x, spec, *rest):
        steps = torch.nn.functional.softplus(x.a[:16] + spec.dt_bias).sum(0)
        strongest.append((steps.view(spec.key_heads, -1) * spec.decay_rate[:, None]).max())
        return delta_net(x, spec, *rest)

    monkeypatch.setattr(kernels, "delta_net", watch)
    driver, hints = Driver(kimi_folder), (9, 70)
    driver.generate(PROMPT, 1, hints=hints)
    assert all(total.exp().isinf() for total in strongest)
    for hint in hints:
        driver.poison()
        branch = PROMPT[:hint] + random_prompt(3, hint)
        reply = driver.generate(branch, 4)
        assert reply.cached == hint
        assert_matches(kimi_folder, branch, reply.tokens, reply.logprobs)


@THOROUGH
def test_it_loads_as_save_pretrained_writes_it(kimi_folder, tmp_path):
    saved = build_kimi(tmp_path / "saved", published=False)
    assert "linear_attn_config" not in (saved / "config.json").read_text()
    assert "model.layers.0.block_sparse_moe.up_proj.weight" in load_file(
        saved / "model.safetensors"
    )
    assert_answers_as(saved, kimi_folder)

    reference.load(kimi_folder).save_pretrained(saved, save_original_format=False)
    assert "model.layers.0.self_attn.conv1d.weight" in load_file(saved / "model.safetensors")
    assert_answers_as(saved, kimi_folder)


@THOROUGH
def test_the_options_that_the_published_model_leaves_off_match(tmp_path):
    options = {"q_lora_rank": 32, "n_shared_experts": 2, "n_group": 3, "topk_group": 2}
    folder = build_kimi(tmp_path, **options, norm_topk_prob=False, linear_conv_kernel_dim=3)
    assert_answers_as(folder, folder)


@THOROUGH
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_rounding_on_load_leaves_the_gates_plain(kimi_folder, kind):
    driver = Driver(kimi_folder, quantization=kind)
    kda = driver.engine.runner.model.body.layers[0]
    assert [(bool(each.bits), each.outputs) for each in kda.project.matrices] == [(1, 192), (0, 36)]
    reply, model = driver.generate(PROMPT, 20), Reference(driver.source, CPU).load(torch.float32)
    assert reply.logprobs == pytest.approx(logprobs_in(model, PROMPT, reply.tokens), abs=1e-3)
    plain = reference.score(kimi_folder, PROMPT, reply.tokens)
    assert reply.logprobs != pytest.approx(plain, abs=1e-2)


@THOROUGH
@pytest.mark.parametrize(
    "write",
    [
        partial(write_block_fp8, size=32),
        partial(write_compressed, **INT4_ARGS, strategy="group", group_size=32),
    ],
    ids=["fp8", "int4"],
)
def test_a_checkpoint_whose_gates_are_quantized_too_matches(write, tmp_path):
    folder = build_kimi(tmp_path / "plain", linear_head_dim=32)
    assert_answers_as(*write(folder, tmp_path / "quantized"))


@THOROUGH
def test_an_adapter_that_was_trained_with_the_published_code_matches(kimi_folder, tmp_path):
    written = adapter_for(kimi_folder)
    path = shutil.copytree(written.folder, tmp_path / "adapter") / "adapter_model.safetensors"
    tensors = load_file(path)
    renamed = {
        name.replace("forget_gate.", "").replace("mlp.shared", "block_sparse_moe.shared"): tensor
        for name, tensor in tensors.items()
    }
    assert renamed.keys() != tensors.keys()
    save_file(renamed, path)
    driver = Driver(kimi_folder, enable_lora=True)
    reply = driver.generate(PROMPT, 8, adapter=driver.engine.runner.adapters.read(path.parent))
    assert_matches(written.merged, PROMPT, reply.tokens, reply.logprobs)


def test_a_worker_that_speculates_has_the_pages_and_slots_of_one_that_does_not(kimi_folder):
    source = resolve(ModelOptions(model=str(kimi_folder)), weights=False)
    plain, drafting = (
        load_model(source, META, torch.float32, Rank(), speculation=each).layout
        for each in (None, SpeculativeConfig(method="ngram", num_speculative_tokens=15))
    )
    assert plain.describe() == drafting.describe()
    assert plain.journal_bytes < drafting.journal_bytes


def k3(config):
    text = merged({"attn_res_block_size": 12, "hidden_act": "situ"}, config)
    names = ["KimiK3ForConditionalGeneration"]
    return {"architectures": names, "model_type": "kimi_k3", "text_config": text}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (k3, "K3"),
        (lambda config: k3(config)["text_config"], "K3"),
        (partial(merged, {"linear_attn_config": {"gate_lower_bound": -5.0}}), "K3"),
        (lambda config: k3(config) | {"architectures": [], "model_type": "kimi_k31"}, "K3.1"),
        (
            partial(merged, {"dsa_config": {"index_topk": 2048}, "mla_use_output_gate": True}),
            "K3.1",
        ),
    ],
)
def test_later_kimis_are_refused_by_name_before_their_weights_are_looked_for(
    kimi_folder, tmp_path, change, name
):
    with pytest.raises(SetupError, match=f"is Kimi {name}, "):
        resolve(with_config(kimi_folder, tmp_path / "later", change), weights=True)


@pytest.mark.parametrize(
    "extra",
    [
        {"mla_use_nope": False},
        {"moe_router_activation_func": "softmax"},
        {"moe_layer_freq": 2},
        {"linear_attn_config": {"allow_neg_eigval": True}},
    ],
    ids=str,
)
def test_a_setting_that_transformers_would_ignore_is_refused(kimi_folder, tmp_path, extra):
    options = with_config(kimi_folder, tmp_path / "other", partial(merged, extra))
    (key,) = extra.get("linear_attn_config", extra)
    with pytest.raises(SetupError, match=key):
        load_model(resolve(options, weights=False), META, torch.float32, Rank())


def test_the_length_limit_is_read_under_kimis_name_for_it(kimi_folder, tmp_path):
    options = with_config(
        kimi_folder, tmp_path / "short", partial(merged, {"model_max_length": 77})
    )
    assert resolve(options, weights=False).max_model_len == 77
