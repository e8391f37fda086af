"""Warm answers equal cold ones and those of `transformers`, and the counters tell the truth."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import serve

SHAPES = {"split": ["--prefill", 1, "--local-prefill-tokens", 0], "colocated": ["--prefill", 0]}
# Without a hint from a chat template, a checkpoint sits this far before the end of a prompt.
PROMPT_MARGIN = 8


def check(folder, replies):
    for reply in replies:
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)


def prefilled(server):
    server.assert_clean()
    return server.total("prefilled_tokens")


def uncached(replies):
    return sum(len(reply.prompt) - reply.cached_tokens for reply in replies)


@pytest.fixture(
    scope="module",
    params=[
        ("qwen", "split"),
        ("qwen", "colocated"),
        pytest.param(("llama", "split"), marks=pytest.mark.thorough),
    ],
    ids="-".join,
)
def roomy(request):
    name, shape = request.param
    folder = request.getfixturevalue(f"{name}_folder")
    with serve(folder, *SHAPES[shape]) as server:
        yield folder, server


def test_prompts_prefilled_in_one_batch_each_resume_at_their_own_position(roomy):
    folder, server = roomy
    before = prefilled(server)
    prompts = [random_prompt(length, seed="batch") for length in (70, 101, 133)]
    server.http.post("/v1/completions", json=server.body(prompts)).raise_for_status()
    longer = [server.complete(prompt + random_prompt(21)) for prompt in prompts]
    check(folder, longer)
    for prompt, reply in zip(prompts, longer, strict=True):
        assert len(prompt) - PROMPT_MARGIN <= reply.cached_tokens <= len(prompt)
    assert prefilled(server) - before == sum(map(len, prompts)) + uncached(longer)


def test_a_repeated_prompt_answers_as_it_did_cold_and_another_salt_starts_cold(roomy):
    folder, server = roomy
    prompt = random_prompt(150, seed="repeat")
    cold, warm = server.complete(prompt, 16), server.complete(prompt, 16)
    salted = server.complete(prompt, 16, cache_salt="another tenant")
    assert cold.cached_tokens == salted.cached_tokens == 0
    assert warm.cached_tokens >= len(prompt) - PROMPT_MARGIN
    assert cold.tokens == warm.tokens == salted.tokens
    check(folder, [cold, warm, salted])


def test_each_turn_of_a_conversation_resumes_from_the_last(roomy):
    folder, server = roomy
    before, prompt, replies = prefilled(server), [], []
    for turn in range(5):
        last = prompt
        prompt = prompt + (replies[-1].tokens if replies else []) + random_prompt(45, seed=turn)
        replies.append(server.complete(prompt, 11))
        assert replies[-1].cached_tokens >= len(last) - PROMPT_MARGIN
    check(folder, replies)
    assert prefilled(server) - before == uncached(replies)


@pytest.mark.parametrize("shared", [1000, 1531, pytest.param(2000, marks=pytest.mark.thorough)])
def test_from_the_third_prompt_on_all_that_they_share_is_a_hit(roomy, shared):
    folder, server = roomy
    before, prefix = prefilled(server), random_prompt(shared)
    # Each tail starts with its own token, so that the shared part ends exactly there.
    prompts = [[*prefix, 300 + n, *random_prompt(2199 - shared, n)] for n in range(16)]
    count = 16 if shared == 2000 else 4
    replies = [server.complete(prompt, 2) for prompt in prompts[:count]]
    assert [reply.cached_tokens for reply in replies[2:]] == [shared] * (count - 2)
    assert prefilled(server) - before == uncached(replies)
    check(folder, replies[-1:])


def test_choices_share_one_prefill_and_each_matches(roomy):
    folder, server = roomy
    before, prompt = prefilled(server), random_prompt(203)
    body = server.body(prompt, 12, n=4, temperature=1.0, seed=1)
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4
    for choice in choices:
        logprobs = choice["logprobs"]["token_logprobs"]
        assert_matches(folder, prompt, choice["token_ids"], logprobs, sampled=True)
    assert prefilled(server) - before <= len(prompt) + 3 * PROMPT_MARGIN


@pytest.fixture(scope="module", params=SHAPES)
def cramped(request, shallow_folder):
    flags = ["--kv-cache-tokens", 1024, "--state-slots", 8, "--max-num-batched-tokens", 100]
    with serve(shallow_folder, *SHAPES[request.param], *flags) as server:
        yield server


def test_warm_answers_match_while_the_cache_evicts(cramped, shallow_folder):
    draw, before = random.Random(0), prefilled(cramped)
    stems = [random_prompt(130 + 17 * n, seed="stem") for n in range(8)]
    prompts = [draw.choice(stems[: draw.choice([2, 8])]) + random_prompt(20, n) for n in range(40)]
    replies = [cramped.complete(prompt, 4) for prompt in prompts]
    check(shallow_folder, replies)
    assert prefilled(cramped) - before == uncached(replies)

    seen, hits, evicted = set(), 0, 0
    for reply in replies:
        hits += reply.cached_tokens > 0
        evicted += reply.cached_tokens == 0 and len(reply.prompt) in seen
        seen.add(len(reply.prompt))
    assert hits and evicted
    check(shallow_folder, cramped.complete_all(prompts[:16], 4))


def test_eight_requests_match_in_memory_for_three(cramped, shallow_folder):
    before = prefilled(cramped)
    replies = cramped.complete_all([random_prompt(110, seed) for seed in range(8)], 150)
    assert [len(reply.tokens) for reply in replies] == [150] * 8
    check(shallow_folder, replies)
    assert prefilled(cramped) - before > uncached(replies), "nothing was preempted"


def test_fifty_clients_on_one_prefix_of_which_half_leave(cramped, shallow_folder):
    prefix = random_prompt(100, seed="crowd")

    def client(n):
        prompt = prefix + random_prompt(5, n)
        if n % 2:
            return cramped.complete(prompt, 10)
        draw = random.Random(n)
        with cramped.abandoned(cramped.body(prompt, 500, stream=draw.random() < 0.5)):
            time.sleep(draw.random() * 0.6)

    with ThreadPoolExecutor(50) as pool:
        replies = [reply for reply in pool.map(client, range(50)) if reply]
    assert len(replies) == 25
    check(shallow_folder, replies)
    cramped.assert_clean()
