"""Each published format gives the weights that its writer meant, whole and in any rank's share."""

import json
import shutil

import pytest
import torch

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.loading.tensors import StoredTensors
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.support.quantized import FP8, PUBLISHED, copy_with, tensors_of
from tests.support.reference import assert_matches, load, logprobs_in, random_prompt

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


def model_of(folder, rank=None, device=CPU, **options):
    source = resolve(ModelOptions(model=str(folder), **options), weights=True)
    return load_model(source, device, torch.float32, rank or Rank())


def matrices(model):
    """Each layer's, widened. Runs of formats are joined, so that plain twins compare."""
    for layer in model.body.layers:
        for linear in layer.linears:
            yield torch.cat([matrix.widened(torch.float32) for matrix in linear.matrices])
        stacks = getattr(getattr(layer, "spec", None), "stacks", ())
        for each in stacks:
            for index in range(each.end - each.first):
                yield from (stack[index].widened(torch.float32) for stack in each[1:])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_format_answers_as_transformers_does_from_its_plain_twin(published, name):
    folder, twin = published(name)
    driver, prompt = Driver(folder), random_prompt(70)
    reply = driver.generate(prompt, 4)
    assert_matches(twin, prompt, reply.tokens, reply.logprobs)
    assert driver.engine.runner.model.weight_bytes < model_of(twin).weight_bytes
    # What `baton verify` compares a server with.
    reference = Reference(driver.source, CPU).load(torch.float32)
    ours, theirs = (logprobs_in(model, prompt, reply.tokens) for model in (reference, load(twin)))
    assert torch.allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_share_that_cuts_through_blocks_has_the_same_weights(published, name):
    folder, twin = published(name)
    if name == "gptq-desc-act":
        with pytest.raises(SetupError, match=r"desc_act.*--tensor-parallel-size 1"):
            model_of(folder, Rank(3, 4))
        return
    ours = model_of(folder, Rank(3, 4))
    for found, expected in zip(matrices(ours), matrices(model_of(twin, ours.rank)), strict=True):
        assert torch.allclose(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["qwen-fp8-dense", "ct-w4-symmetric", "gptq", "modelopt"])
def test_a_rank_reads_only_its_share_of_the_codes(published, name, monkeypatch):
    read, sizes = StoredTensors.read, []

    def counting(self, name, *arguments):
        part = read(self, name, *arguments)
        sizes.append(part.numel() * (part.dtype == FP8 or name.endswith(("packed", "qweight"))))
        return part

    folder = published(name)[0]
    monkeypatch.setattr(StoredTensors, "read", counting)
    model_of(folder)
    whole = sum(sizes)
    model_of(folder, Rank(1, 2))
    assert sum(sizes) - whole == whole / 2


@pytest.mark.parametrize("name", ["qwen-fp8", "ct-w4-symmetric", "gptq-qwen", "modelopt"])
def test_the_config_alone_gives_a_checkpoints_size_and_random_weights_of_it(published, name):
    folder = published(name)[0]
    real = model_of(folder).weight_bytes
    for model in (
        model_of(folder, device=torch.device("meta")),
        model_of(folder, load_format="dummy"),
    ):
        assert model.weight_bytes == pytest.approx(real, rel=0.02)


def test_deltanets_narrow_gates_may_be_quantized_too(qwen_folder, tmp_path):
    stored, plain = tensors_of(qwen_folder), tensors_of(qwen_folder)
    for name in [name for name in stored if name.endswith(("_a.weight", "_b.weight"))]:
        stored[name], stored[f"{name}_scale"] = (plain[name] * 64).to(FP8), torch.tensor(1 / 64)
        plain[name] = stored[name].float() / 64
    driver, prompt = Driver(copy_with(qwen_folder, tmp_path / "fp8", stored)), random_prompt(30)
    reply = driver.generate(prompt, 3)
    assert_matches(
        copy_with(qwen_folder, tmp_path / "plain", plain), prompt, reply.tokens, reply.logprobs
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modelopt", {f"{UP}.weight_scale": None}, f"{UP}.weight is stored as F8_E4M3"),
        ("modelopt", {f"{UP}.weight_scale": torch.ones(50, 1)}, "scales, which do not suit"),
        ("modelopt", {f"{UP}.weight": torch.ones(128, 64)}, f"{UP}.weight is stored as F32"),
        ("modelopt", {f"{UP}.pre_quant_scale": torch.ones(64)}, "has the tensor .*pre_quant_scale"),
        ("gptq", {f"{UP}.qweight": torch.ones(16, 128).int()}, "qweight has shape"),
        ("gptq", {f"{UP}.qzeros": None}, "has no tensor .*qzeros"),
        ("gptq", {f"{UP}.g_idx": torch.zeros(64).int()}, "does not give each group 32 columns"),
        ("gptq", {f"{UP}.bias": torch.ones(128)}, f"has the tensor {UP}.bias"),
    ],
)
def test_tensors_that_do_not_add_up_stop_the_start(published, tmp_path, name, change, message):
    folder = published(name)[0]
    tensors = {key: each for key, each in (tensors_of(folder) | change).items() if each is not None}
    with pytest.raises(SetupError, match=message):
        model_of(copy_with(folder, tmp_path / "changed", tensors))


def test_fp8_needs_no_word_in_any_config_but_gptq_and_awq_look_alike(published, tmp_path):
    folder, twin = published("modelopt")
    (shutil.copytree(folder, tmp_path / "fp8") / "hf_quant_config.json").unlink()
    assert all(map(torch.equal, matrices(model_of(tmp_path / "fp8")), matrices(model_of(twin))))
    folder = published("awq")[0]
    with pytest.raises(SetupError, match="whether that is GPTQ or AWQ"):
        model_of(copy_with(folder, tmp_path / "awq", tensors_of(folder), quantization_config=()))


def test_gptq_v2_stores_its_zeros_as_they_are(published, tmp_path):
    folder, twin = published("gptq")
    tensors = {
        name: each + 0x11111111 if "qzeros" in name else each
        for name, each in tensors_of(folder).items()
    }
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["checkpoint_format"] = "gptq_v2"
    second = copy_with(folder, tmp_path / "v2", tensors, quantization_config=config)
    assert all(map(torch.equal, matrices(model_of(second)), matrices(model_of(twin))))
