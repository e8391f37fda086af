"""--quantization and --kv-cache-dtype."""

import pytest
import torch

from baton.loading import weights
from baton.loading.quantize import quantize
from baton.loading.schemes import MXFP4, ON_LOAD, Format
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.loading.test_formats import CPU, matrices, model_of
from tests.support.reference import logprobs_in, random_prompt

PROMPT = random_prompt(90)


def error(reply, model):
    return float(
        (torch.tensor(reply.logprobs) - logprobs_in(model, PROMPT, reply.tokens)).abs().max()
    )


@pytest.mark.parametrize(("kind", "least", "most"), [("fp8", 0.015, 0.03), ("int4", 0.06, 0.12)])
def test_rounding_moves_the_weights_by_what_its_bits_allow(llama_folder, kind, least, most):
    ours, plain = (matrices(model_of(llama_folder, quantization=each)) for each in (kind, None))
    for found, exact in zip(ours, plain, strict=True):
        assert least < (found - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("form", [Format(4, 1, 2), Format(8, 1, 2), MXFP4], ids=str)
def test_a_block_of_zeros_or_of_one_sign_stays_finite(form):
    codes, scales = quantize(torch.tensor([[0.0, 0.0], [3.0, 3.0], [-1e4, -1e-4]]), form, (1, 2))
    assert codes.float().isfinite().all() and (scales > 0).all()


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize(
    "family",
    [
        "qwen_moe",
        "granite_moe",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("nemotron", "nemotron_latent")
        ),
    ],
)
def test_a_model_rounded_on_load_answers_as_its_dequantized_weights(request, family, kind):
    driver = Driver(request.getfixturevalue(f"{family}_folder"), quantization=kind)
    reply, reference = driver.generate(PROMPT, 6), Reference(driver.source, CPU)
    assert error(reply, reference.load(torch.float32)) < 1e-3 < error(reply, reference.original())


def test_the_head_the_router_the_decays_and_the_vision_tower_stay_plain(qwen_moe_folder):
    plain, model = model_of(qwen_moe_folder), model_of(qwen_moe_folder, quantization="int4")
    delta_net, experts = model.body.layers[:2]
    assert [(each.bits, each.outputs) for each in delta_net.project.matrices] == [(4, 320), (0, 8)]
    assert torch.equal(experts.spec.router, plain.body.layers[1].spec.router)
    assert (model.vision.nbytes, model.embedding.head.matrix.bits) == (plain.vision.nbytes, 0)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_neither_ranks_nor_pieces_change_the_rounded_weights(llama_folder, kind, monkeypatch):
    *_, gate_up, down = matrices(model_of(llama_folder, quantization=kind))
    *_, own_gate_up, own_down = matrices(model_of(llama_folder, Rank(1, 4), quantization=kind))
    assert torch.equal(own_down, down[:, 32:64])
    assert torch.equal(own_gate_up, torch.cat([gate_up[32:64], gate_up[160:192]]))

    monkeypatch.setattr(weights, "PIECE", 1)
    whole = torch.randn(300, 64)
    monkeypatch.setattr(weights.Weights, "_random", lambda *_: whole)
    found = weights.Weights(None, CPU, torch.float32, Rank(), rounding=ON_LOAD[kind]).matrix(
        "m", (300, 64)
    )
    assert (found.widened(torch.float32) - whole).norm() < 0.12 * whole.norm()


def test_fp8_pages_are_a_quarter_of_float32s_and_the_state_stays(qwen_folder):
    plain, small = (model_of(qwen_folder, kv_cache_dtype=each).layout for each in ("auto", "fp8"))
    token_bytes = [each.page_bytes / each.page_tokens for each in (plain, small)]
    assert (token_bytes[0], plain.slot_bytes) == (4 * token_bytes[1], small.slot_bytes)


def test_fp8_pages_use_the_checkpoints_scales_and_else_one(published, llama_folder):
    for folder, scales in (published("modelopt")[0], (0.02, 0.01)), (llama_folder, (1.0, 1.0)):
        driver = Driver(folder, kv_cache_dtype="fp8")
        spec = driver.engine.runner.model.body.layers[0].spec
        assert (spec.key_scale, spec.value_scale) == pytest.approx(scales)
        reply, reference = driver.generate(PROMPT, 6), Reference(driver.source, CPU)
        exact = error(reply, reference.load(torch.float32))
        assert error(reply, reference.load(torch.float32, rounding=True)) < exact / 5
        assert driver.generate(PROMPT, 6).logprobs == pytest.approx(reply.logprobs, abs=exact / 5)
