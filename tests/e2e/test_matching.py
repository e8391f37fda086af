"""Through real processes and HTTP, replies are those of `transformers`, split and colocated."""

import random
from types import SimpleNamespace

import pytest

from tests.support.reference import assert_matches, greedy, random_prompt
from tests.support.servers import serve

SLOTS = 40


@pytest.fixture(
    scope="module",
    params=[
        ("qwen", "split", 17),
        ("shallow", "colocated", 64),
        pytest.param(("qwen_text", "split", 100), marks=pytest.mark.thorough),
        ("llama", "split", 64),
        pytest.param(("llama", "colocated", 17), marks=pytest.mark.thorough),
    ],
    ids=lambda param: "-".join(map(str, param)),
)
def fleet(request):
    name, shape, budget = request.param
    folder = request.getfixturevalue(f"{name}_folder")
    flags = ["--max-num-batched-tokens", budget, "--state-slots", SLOTS]
    flags += ["--prefill", 1, "--local-prefill-tokens", 0] if shape == "split" else ["--prefill", 0]
    with serve(folder, *flags) as server:

        def check(replies, **options):
            for reply in replies:
                assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs, **options)

        yield SimpleNamespace(server=server, folder=folder, split=shape == "split", check=check)
        server.assert_clean()


@pytest.mark.parametrize("length", [1, 2, 40])
def test_the_last_prompt_token_enters_the_state_once(fleet, length):
    prompt = random_prompt(length)
    received = fleet.server.total("received_bytes")
    reply = fleet.server.complete(prompt, 12)
    assert reply.tokens == greedy(fleet.folder, prompt, 12)
    fleet.check([reply])
    assert (reply.prefill_id is not None) == fleet.split
    fleet.server.assert_clean()
    assert (fleet.server.total("received_bytes") > received) == fleet.split


@pytest.mark.parametrize("order", [(63, 65, 257, 700), (700, 257, 65, 63), (257, 63, 700, 65)])
def test_chunked_prompts_match_in_any_order_of_arrival(fleet, order):
    # One request with several prompts fixes their order, as several connections would not.
    prompts = [random_prompt(length, seed=order[0]) for length in order]
    answer = fleet.server.http.post("/v1/completions", json=fleet.server.body(prompts)).json()
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        assert_matches(fleet.folder, prompt, choice["token_ids"], logprobs)


def test_a_one_token_prompt_finds_no_stale_state(fleet):
    fleet.server.complete_all([random_prompt(6, seed) for seed in range(SLOTS + 4)], 20)
    fleet.check(fleet.server.complete_all([[token] for token in range(1000, 1008)], 4))


@pytest.mark.parametrize("streams", [3, 7, 33])
def test_streams_that_stop_by_themselves_get_their_own_tokens_and_no_more(fleet, streams):
    stops = random.Random(streams).sample(range(300, 2048), 200)
    prompts = [random_prompt(5 + n % 7, seed=f"{streams}/{n}") for n in range(streams)]
    replies = fleet.server.complete_all(prompts, 40, stop_token_ids=stops)
    fleet.check(replies)
    assert len({len(reply.tokens) for reply in replies}) > 1
    for reply in replies:
        assert not set(reply.tokens[:-1]) & set(stops)
        assert reply.finish == ("stop" if reply.tokens[-1] in stops else "length")
        assert reply.finish == "stop" or len(reply.tokens) == 40


def test_a_seeded_reply_is_the_same_alone_and_in_a_crowd(fleet):
    prompts = [random_prompt(20, seed) for seed in range(6)]
    sampling = {"temperature": 1.0, "top_p": 0.95, "seed": 7}
    alone = fleet.server.complete(prompts[3], 16, **sampling)
    crowd = fleet.server.complete_all(prompts, 16, **sampling)
    assert crowd[3].tokens == alone.tokens != greedy(fleet.folder, prompts[3], 16)
    fleet.check(crowd, sampled=True)
