"""DeepSeek-V4's published formats, and its MTP head."""

import contextlib
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from baton.errors import SetupError
from baton.loading.formats import rounded
from baton.loading.schemes import MXFP4, read_scheme, scheme_on_load
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.loading.test_formats import CPU, matrices, model_of
from tests.support.deepseek_v4_forms import PlainHead, build_with_head, write_published
from tests.support.draft_heads import watch_drafts
from tests.support.quantized import copy_with
from tests.support.reference import assert_matches, logprobs_in, random_prompt, score

THOROUGH = pytest.mark.thorough
MTP = {"method": "mtp"}
EXPERT = "layers.1.ffn.experts.0.w2"


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return build_with_head(tmp_path_factory.mktemp("v4-head"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Its layers are not quiet, so that every weight counts."""
    parent = tmp_path_factory.mktemp("v4-formats")
    loud = build_with_head(parent, quiet=1)
    return cache(lambda release: write_published(loud, parent / release, release))


def changed(folder, target, tensors):
    merged = load_file(folder / "model.safetensors") | tensors
    return copy_with(folder, target, {n: t for n, t in merged.items() if t is not None})


def assert_drafts_match(seen, plain):
    whole = [tokens for tokens, logits in seen.items() if len(logits) == 3]
    for tokens in whole[0], whole[-1]:
        expected = plain.draft_logits(tokens, 3)
        torch.testing.assert_close(torch.stack(seen[tokens]), expected, atol=1e-4, rtol=0)


@THOROUGH
@pytest.mark.parametrize("release", ["flash", "base"])
def test_a_release_and_its_head_answer_as_from_their_plain_twin(
    stored, release, tmp_path, monkeypatch
):
    (folder, twin), prompt = stored(release), random_prompt(40)
    driver = Driver(folder, speculative_config=MTP, overlap=False)
    seen, reply = watch_drafts(driver, monkeypatch), driver.generate(prompt, 6)
    assert_matches(twin, prompt, reply.tokens, reply.logprobs)
    assert_drafts_match(seen, PlainHead(twin, tmp_path / "block"))
    # What `baton verify` compares a server with.
    verified = logprobs_in(Reference(driver.source, CPU).load(torch.float32), prompt, reply.tokens)
    assert verified.tolist() == pytest.approx(score(twin, prompt, reply.tokens), abs=1e-4)


@THOROUGH
def test_a_ranks_share_has_the_same_weights_and_its_experts_stay_packed(stored):
    folder, twin = stored("flash")
    ours = model_of(folder, Rank(1, 2))
    for found, expected in zip(matrices(ours), matrices(model_of(twin, ours.rank)), strict=True):
        assert torch.equal(found, expected)
    routed, shared = ours.body.layers[1].spec.stacks
    assert routed.up.mxfp4 and routed.down.mxfp4 and shared.up.bits == 8


@THOROUGH
@pytest.mark.parametrize("release", ["flash", "base"])
def test_the_config_alone_gives_the_size_and_random_weights_of_it(stored, release):
    folder = stored(release)[0]
    real = model_of(folder).weight_bytes
    assert model_of(folder, device=torch.device("meta")).weight_bytes == real
    driver = Driver(folder, load_format="dummy")
    assert driver.engine.runner.model.weight_bytes == real
    assert len(driver.generate(random_prompt(5), 2).tokens) == 2


@THOROUGH
@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, "w2.weight is stored as I8"),
        (torch.ones(64, 2), "w2.weight is stored as I8"),
        (torch.ones(64, 4).to(torch.float8_e8m0fnu), r"w2.scale has shape \[64, 4\]"),
    ],
)
def test_mxfp4_without_its_own_scales_is_refused(stored, tmp_path, scale, message):
    with pytest.raises(SetupError, match=message):
        model_of(changed(stored("flash")[0], tmp_path / "bad", {f"{EXPERT}.scale": scale}))


def test_mxfp4_takes_four_and_a_quarter_bits_and_is_cut_only_between_its_blocks():
    weights = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    whole = rounded("w", (8, 256), MXFP4, lambda _, own: weights[:, own.start : own.stop])
    matrix = whole.cut(range(8), range(256))
    found = matrix.widened(torch.float32)
    assert matrix.nbytes * 8 == 4.25 * weights.numel()
    assert 0.08 < (found - weights).norm() / weights.norm() < 0.14
    assert torch.equal(whole.cut(range(8), range(96, 170)).widened(torch.float32), found[:, 96:170])
    with pytest.raises(SetupError, match="would begin at column 16"):
        whole.cut(range(8), range(16, 80))


def test_expert_dtype_names_the_routed_experts_format():
    config = {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}
    scheme = read_scheme("it", [config], {})
    assert scheme.format_of("mtp.0.mlp.experts.3.up_proj") == MXFP4
    assert scheme.format_of("layers.0.mlp.shared_experts.up_proj").bits == 8
    assert scheme_on_load("it", scheme, "fp8") is None
    with pytest.raises(SetupError, match="expert_dtype=nvfp4"):
        read_scheme("it", [config | {"expert_dtype": "nvfp4"}], {})


@THOROUGH
@pytest.mark.parametrize("length", [9, 125])
def test_the_drafts_are_those_of_the_description(headed, length, tmp_path, monkeypatch):
    """After chunks, a cache hit, and accepted and rejected drafts. The window fills, or not."""
    prompt = random_prompt(length)
    driver = Driver(headed, speculative_config=MTP, max_num_batched_tokens=48, overlap=False)
    driver.generate(prompt[:-3], 1)
    driver.poison()
    seen, reply = watch_drafts(driver, monkeypatch), driver.generate(prompt, 24)
    assert reply.cached == length - 3
    assert 0 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
    assert_matches(headed, prompt, reply.tokens, reply.logprobs)
    assert_drafts_match(seen, PlainHead(headed, tmp_path / "block"))


@THOROUGH
@pytest.mark.parametrize("ranks", [1, 2])
def test_drafts_in_flight_change_no_reply_of_a_batch(headed, ranks):
    """As on a GPU, where the ids that choose the first layers' experts are only on the device."""
    driver = Driver(headed, speculative_config=MTP, tensor_parallel_size=ranks)
    prompts, drafting = [random_prompt(n, 1) for n in (1, 122)], driver.scheduler.drafting
    with contextlib.closing(driver.group):
        replies = [driver.submit(prompt, 20) for prompt in prompts]
        driver.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == 20
        assert_matches(headed, prompt, reply.tokens, reply.logprobs)
    assert 0.1 < drafting.accepted / drafting.drafted < 0.95


@THOROUGH
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them there")
def test_the_gpu_kernels_draft_from_the_published_formats_in_the_interpreter(tmp_path, monkeypatch):
    cuda = pytest.importorskip("baton.kernels.cuda")
    monkeypatch.setattr("baton.engine.build.choose_kernels", lambda _: cuda)
    small = build_with_head(
        tmp_path,
        num_hidden_layers=2,
        compress_ratios=[0, 4],
        n_routed_experts=3,
        num_experts_per_tok=1,
    )
    (folder, twin), prompt = write_published(small, tmp_path / "flash", "flash"), random_prompt(3)
    driver = Driver(folder, speculative_config=MTP, overlap=False)
    seen, reply = watch_drafts(driver, monkeypatch), driver.generate(prompt, 5)
    assert_matches(twin, prompt, reply.tokens, reply.logprobs)
    assert_drafts_match(seen, PlainHead(twin, tmp_path / "block"))


@THOROUGH
def test_another_kind_of_drafter_is_no_head(headed, tmp_path):
    """DSpark is stored under `mtp` too."""
    other = changed(headed, tmp_path / "other", {"mtp.0.h_proj.weight": None})
    with pytest.raises(SetupError, match="has no MTP head"):
        Driver(other, speculative_config=MTP)
    assert model_of(other).draft_head is None


@THOROUGH
def test_the_head_may_come_with_copies_of_the_models_two_ends(headed, tmp_path):
    copies = {f"mtp.0.{name}.weight": torch.ones(1) for name in ("emb.tok_emb", "head")}
    driver = Driver(changed(headed, tmp_path / "copies", copies), speculative_config=MTP)
    assert driver.engine.runner.model.draft_head
