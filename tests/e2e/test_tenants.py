"""Two tenants on a split fleet with few seats."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import Client, serve, wait_until

pytest.importorskip("nixl")

LOCAL_TOKENS = 50
KEYS = "{version: 1, tenants: [{name: heavy, keys: [h]}, {name: light, keys: [l]}]}"


@pytest.fixture(scope="module")
def fleet(qwen_folder, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    flags = ["--prefill", 1, "--local-prefill-tokens", LOCAL_TOKENS, "--max-num-seqs", 4]
    flags += ["--max-num-batched-tokens", 64, "--keys-file", keys, "--log-format", "json"]
    with serve(qwen_folder, *flags) as server:
        heavy, light = (Client(server.url, {"x-api-key": key}) for key in "hl")
        yield server.process, heavy, light
        heavy.assert_clean()


def test_a_tenant_finds_only_its_own_prefixes_and_its_record_says_where_it_ran(fleet):
    (process, heavy, light), prompt = fleet, random_prompt(200, seed="tenants")
    replies = [client.complete(prompt) for client in (heavy, heavy, light)]
    assert [reply.cached_tokens > 0 for reply in replies] == [False, True, False]

    record = json.loads(process.wait_for_output(r'.*"tenant": "light".*\n')[0])
    assert record["workers"] == [replies[2].prefill_id, replies[2].decode_id]
    assert (record["prompt_tokens"], record["generated_tokens"]) == (200, 8)
    assert all(record[f"{phase}_s"] > 0 for phase in ("preparing", "prefill", "decode"))
    assert "baton_tenant_prompt_tokens_total{model=" in light.http.get("/metrics").text


def test_a_light_tenant_is_served_while_a_flood_holds_every_seat(fleet, qwen_folder):
    _, heavy, light = fleet
    prompts = [random_prompt(LOCAL_TOKENS + 20, seed=f"flood {number}") for number in range(9)]
    with ThreadPoolExecutor(1) as pool:
        flood = pool.submit(heavy.complete_all, prompts, 300)
        wait_until(lambda: heavy.total("waiting", "prefill") and heavy.total("waiting", "decode"))
        replies = [light.complete(random_prompt(n, seed="light"), 3) for n in (10, 100)]
        assert [bool(reply.prefill_id) for reply in replies] == [False, True]
        assert heavy.total("waiting") and heavy.total("preemptions", "decode")
        for reply in *replies, *flood.result():
            assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)
