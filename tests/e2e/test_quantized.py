"""Quantized models through real processes: handoffs, also between degrees, and the cache."""

import pytest
import torch

from baton.loading.source import resolve
from baton.options import ModelOptions
from baton_launcher.reference import Reference
from tests.support.quantized import PUBLISHED
from tests.support.reference import assert_matches, logprobs_in, random_prompt
from tests.support.servers import route, serve, start_worker

pytest.importorskip("nixl")

SPLIT = "--prefill", 1, "--local-prefill-tokens", 0
FORMATS = [
    pytest.param(name, marks=[pytest.mark.thorough] * (name != "qwen-fp8")) for name in PUBLISHED
]


@pytest.mark.parametrize("name", FORMATS)
def test_a_published_format_matches_its_plain_twin_through_a_handoff(published, name):
    folder, twin = published(name)
    with serve(folder, *SPLIT) as server:
        first = server.complete(random_prompt(150))
        again = server.complete([*first.prompt, *first.tokens, 7])
    assert first.prefill_id and again.cached_tokens >= 149
    for reply in first, again:
        assert_matches(twin, reply.prompt, reply.tokens, reply.logprobs)


def test_rounded_weights_and_fp8_pages_pass_between_degrees(qwen_folder):
    flags = "--quantization", "int4", "--kv-cache-dtype", "fp8"
    with (
        start_worker("prefill", qwen_folder, *flags, "--tensor-parallel-size", 2) as prefill,
        start_worker("decode", qwen_folder, *flags) as decode,
        route(qwen_folder, [prefill, decode], "--local-prefill-tokens", 0) as server,
    ):
        reply = server.complete(random_prompt(200), 12)
        (worker,) = server.workers("decode")
    assert reply.prefill_id and worker["received_bytes"] and not worker["prefilled_tokens"]
    model = ModelOptions(model=str(qwen_folder), quantization="int4", kv_cache_dtype="fp8")
    reference = Reference(resolve(model, weights=True), torch.device("cpu"))
    rounded, exact = (
        (
            logprobs_in(reference.load(torch.float32, each), reply.prompt, reply.tokens)
            - torch.tensor(reply.logprobs)
        )
        .abs()
        .mean()
        for each in (True, False)
    )
    assert rounded < exact / 5
