import openai
import pytest

from baton_router.generation import GenerationError
from tests.support.checkpoints import END_OF_TEXT, END_OF_TURN


def complete(api, prompt="Hi", **fields):
    response = api.http.post("/v1/completions", json={"prompt": prompt} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_reply_has_its_text_usage_and_the_workers_that_made_it(api):
    api.backend.say("one two")
    raw = api.openai.completions.with_raw_response.create(
        model="org/alias", prompt=[1000, 1001, 1002], extra_headers={"x-request-id": "mine-1"}
    )
    reply = raw.parse()
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("one two", "stop")
    assert reply.model == "org/alias"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        3,
        len(api.backend.tokens),
    )
    assert reply.usage.prompt_tokens_details.cached_tokens == 1
    assert raw.headers["x-request-id"] == api.backend.generation.request_id == "mine-1"
    assert (raw.headers["x-baton-decode"], raw.headers["x-baton-prefill"]) == (
        "decode-1",
        "prefill-1",
    )


def test_sampling_takes_the_models_defaults_and_a_new_seed(api):
    complete(api)
    complete(api, temperature=None, top_k=-1)
    first, second = (reply.generations[0].sampling for reply in api.backend.replies)
    assert (first.temperature, first.top_k, first.max_tokens) == (0.6, 20, 16)
    assert (second.temperature, second.top_k) == (0.6, 0)
    assert set(first.stop_tokens) == {END_OF_TEXT, END_OF_TURN}
    assert first.seed != second.seed


def test_every_sampling_field_reaches_the_worker(api):
    same = {"temperature": 1.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "max_tokens": 9}
    same |= {"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.1}
    same |= {"min_tokens": 2, "logprobs": 3}
    other = {"logit_bias": {"7": -100}, "ignore_eos": True, "stop_token_ids": [9]}
    complete(api, **same, **other, seed=2**64 - 2, cache_salt="tenant", n=2, user="u", best_of=1)
    generation = api.backend.generation
    sampling = generation.sampling
    assert {name: getattr(sampling, name) for name in same} == same
    assert (sampling.logit_bias, sampling.stop_tokens, sampling.seed) == ({7: -100}, (9,), -2)
    assert (generation.salt, generation.n) == ("tenant", 2)


@pytest.mark.parametrize("tokens_per_delta", [1, 3, 100])
def test_a_stop_string_ends_text_count_and_sequence(api, tokens_per_delta):
    api.backend.say("1,2,3;;4,5,6")
    api.backend.tokens_per_delta = tokens_per_delta
    reply = complete(api, stop=[";;", "x"], logprobs=0, return_token_ids=True)
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (
        "1,2,3",
        "stop",
        ";;",
    )
    assert reply["usage"]["completion_tokens"] == len(choice["token_ids"]) == 7
    assert len(choice["logprobs"]["tokens"]) == 7
    assert api.backend.replies[0].stopped == ({0} if tokens_per_delta < 100 else set())


def test_stop_strings_wait_for_min_tokens_and_can_be_kept(api):
    api.backend.say("1,2,3,4")
    reply = complete(api, stop=",", min_tokens=2, include_stop_str_in_output=True)
    assert reply["choices"][0]["text"] == "1,2,"


def test_what_began_like_a_stop_string_is_not_lost(api):
    api.backend.say("1;")
    assert complete(api, stop=";;")["choices"][0]["text"] == "1;"


def test_a_stop_token_is_counted_but_not_shown(api):
    api.backend.tokens = api.backend.tokenizer.encode("12")
    choice = complete(api, stop_token_ids=api.backend.tokens[1:])["choices"][0]
    assert (choice["text"], choice["stop_reason"]) == ("1", api.backend.tokens[1])


def test_special_tokens_show_only_on_request(api):
    api.backend.say("1<|im_start|>2")
    assert complete(api)["choices"][0]["text"] == "12"
    assert complete(api, skip_special_tokens=False)["choices"][0]["text"] == "1<|im_start|>2"


@pytest.mark.parametrize("prompts", [["1", "22"], [[16], [17, 17]]])
def test_choices_are_numbered_prompt_by_prompt(api, prompts):
    api.backend.say("!")
    reply = complete(api, prompts, n=2, echo=True)
    texts = [(choice["index"], choice["text"]) for choice in reply["choices"]]
    assert texts == [(0, "1!"), (1, "1!"), (2, "22!"), (3, "22!")]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 8)


def test_a_refusal_by_the_fleet_says_when_to_try_again(api):
    async def start(generation):
        raise GenerationError(429, "The queue is full.", retry_after_s=2)

    api.backend.before_start = start
    with pytest.raises(openai.RateLimitError) as refusal:
        api.completions.create(model="m", prompt=[[1], [1, 2], [1, 2, 3]])
    assert refusal.value.response.headers["retry-after"] == "2"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_from_its_second_token(api, max_tokens):
    api.backend.say("45")
    reply = complete(api, "123", echo=True, logprobs=2, max_tokens=max_tokens)
    choice, text = reply["choices"][0], "12345"[: 3 + max_tokens]
    scores = choice["logprobs"]
    assert (choice["text"], scores["tokens"]) == (text, list(text))
    assert scores["text_offset"] == list(range(len(text)))
    tokens = api.backend.tokenizer.encode(text)
    assert scores["token_logprobs"] == [None, *(-token / 1000 for token in tokens[1:])]
    assert scores["top_logprobs"][:2] == [None, {" bh": -0.001, " bi": -9999, "2": -0.017}]
    assert reply["usage"]["completion_tokens"] == max_tokens


def test_a_stream_has_one_chunk_for_each_token_and_the_last_says_why(api):
    api.backend.say("é!")
    chunks = list(api.completions.create(model="m", prompt="Hi", max_tokens=3, stream=True))
    told = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks]
    assert told == [("", None), ("é", None), ("!", "length")]


def test_usage_can_run_along_with_a_stream(api):
    api.backend.say("12")
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = api.completions.create(model="m", prompt="1", stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in stream] == [1, 2, 3, 3]


@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "Ho"]])
def test_a_failure_after_the_first_token_is_an_error_not_a_short_reply(api, prompt):
    api.backend.fail_at_end = GenerationError(503, "No worker is left.")
    with pytest.raises(openai.APIError, match="No worker is left"):
        list(api.completions.create(model="m", prompt=prompt, stream=True))
    assert api.http.post("/v1/completions", json={"prompt": prompt}).status_code == 503


def test_tokenize_and_detokenize_are_inverses(api):
    text = "naïve <|im_end|> 語"
    answer = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"])
    assert END_OF_TURN in answer["tokens"]
    assert api.http.post("/detokenize", json={"tokens": answer["tokens"]}).json()["prompt"] == text


def test_models_and_probes_follow_the_fleet(api):
    api.backend.ready, api.backend.max_model_len = False, 77
    assert [model.id for model in api.openai.models.list()] == ["m", "org/alias"]
    assert api.openai.models.retrieve("org/alias").max_model_len == 77
    assert [api.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    api.backend.ready = True
    assert api.http.get("/ready").status_code == 200
