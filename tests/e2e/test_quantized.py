"""Quantized models through real processes: handoffs, the cache, drains, grammars and images."""

import json
import signal

import pytest
import torch

from baton.loading.source import resolve
from baton.options import ModelOptions
from baton_launcher.reference import Reference
from tests.chaos.cluster import metric
from tests.chaos.streams import KINDS, NUMBERS, Stream, begin, prompt_of, run_all
from tests.support import images
from tests.support.faulty import start_faulty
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


@pytest.mark.thorough
def test_a_drain_changes_no_stream_of_a_quantized_model_with_a_grammar_or_without(
    published, tmp_path
):
    folder, twin = published("awq")
    ten = {"structured_outputs": {"json": NUMBERS | {"minItems": 10, "maxItems": 10}}}
    kinds = [KINDS["schema"] | ten, KINDS["greedy"], KINDS["sampled"]] * 2

    def streams_of(client):
        return [Stream(client, prompt_of(70, n), 64, **kind) for n, kind in enumerate(kinds)]

    with start_worker("decode", twin) as plain, route(twin, [plain]) as server:
        expected = run_all(streams_of(server))
    with (
        start_faulty("decode", folder, folder=tmp_path) as first,
        start_faulty("decode", folder, folder=tmp_path) as second,
        route(folder, [first, second]) as server,
    ):
        with first.faults.on("slow_steps"):
            streams = begin(streams_of(server))
            pids = {worker["id"]: worker["pid"] for worker in server.workers()}
            drained = first if pids[streams[0].headers["x-baton-decode"]] == first.pid else second
            drained.signal(signal.SIGTERM)
            assert drained.wait() == 0
        assert [stream.result() for stream in streams] == expected
        assert len(json.loads(streams[0].text)) == 10
        assert metric(server, 'baton_migrations_total{outcome="ok"}')
        server.assert_clean()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen-fp8", "gptq-symmetric"])
def test_a_quantized_model_sees_an_image_as_its_plain_twin_does(tmp_path, name):
    folder, twin = PUBLISHED[name][1](images.build_seeing_qwen(tmp_path / "qwen"), tmp_path / name)
    image = images.noise(40, 24)
    with serve(folder, *SPLIT) as server:
        response = images.ask(server, images.part(images.saved(image)))
    assert images.errors(twin, response, [image]).abs().max() < 1e-3
    assert response.headers["x-baton-prefill"]
