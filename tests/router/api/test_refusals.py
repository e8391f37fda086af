import functools
import logging

import pytest

from tests.router.text.templates import WEATHER

HI = [{"role": "user", "content": "Hi"}]
VALID = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/tokenize": {},
    "/detokenize": {},
}


def nested(levels):
    return functools.reduce(lambda inner, _: {"items": inner}, range(levels), {})


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]}


def with_tool(parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters, "strict": True}}]}


COMPLETIONS = [
    ("prompt", {"prompt": None}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": [[]]}),
    ("prompt", {"prompt": [2048]}),
    ("prompt", {"prompt": [1, "a"]}),
    ("prompt", {"prompt": ["a", 1]}),
    ("prompt", {"prompt": ["a"] * 1025}),
    ("prompt", {"prompt": [1] * 1000}),
    ("prompt", {"prompt": "word " * 10**6}),
    ("prompt[0]", {"prompt": [-1]}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": 1000}),
    ("max_tokens", {"max_tokens": "many"}),
    ("min_tokens", {"min_tokens": 5, "max_tokens": 4}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "nan"}),
    ("top_p", {"top_p": 1.1}),
    ("n", {"n": 0}),
    ("n", {"n": 1025}),
    ("logprobs", {"logprobs": 21}),
    ("logit_bias", {"logit_bias": {"2048": 1}}),
    ("logit_bias", {"logit_bias": {"word": 1}}),
    ("logit_bias", {"logit_bias": {"1": 101}}),
    ("stop", {"stop": ["a"] * 65}),
    ("stop", {"stop": "a" * 1025}),
    ("stop_token_ids", {"stop_token_ids": [2048]}),
    ("suffix", {"suffix": "end"}),
    ("best_of", {"best_of": 2}),
    ("prompt_embeds", {"prompt_embeds": "AAAA"}),
    ("vllm_xargs", {"vllm_xargs": {"a": 1}}),
    ("allowed_token_ids", {"allowed_token_ids": []}),
    ("allowed_token_ids", {"allowed_token_ids": [2048]}),
    ("bad_words", {"bad_words": ["a"] * 1025}),
    ("bad_words[0]", {"bad_words": [" "]}),
    ("prompt_logprobs", {"prompt_logprobs": 21}),
    ("prompt_logprobs", {"prompt_logprobs": 1, "stream": True}),
    ("prompt", {"truncate_prompt_tokens": 0}),
    ("thinking_token_budget", {"thinking_token_budget": -2}),
    ("guided_regex", {"guided_regex": "("}),
    ("guided_grammar", {"guided_grammar": "root ::= missing"}),
    ("guided_choice", {"guided_regex": "a", "guided_choice": ["a"]}),
    ("structured_outputs.structural_tag", {"structured_outputs": {"structural_tag": "{}"}}),
    ("structured_outputs", {"structured_outputs": {"regex": "("}}),
    ("structured_outputs", {"structured_outputs": {"regex": "a", "choice": ["a"]}}),
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ARGUMENTS = "messages[1].tool_calls[0].function.arguments"
SELF_REFERRING = {f"p{n}": {"items": {"$ref": "#"}, "maxItems": n + 1} for n in range(1000)}
CHAT = [
    ("messages", {"messages": []}),
    ("messages", {"messages": HI * 10_001}),
    ("messages", {"messages": HI * 1000}),
    ("messages[0].role", {"messages": [{"role": "robot"}]}),
    ("messages[0].content[0].image_url", {"messages": [{"role": "user", "content": [IMAGE]}]}),
    (ARGUMENTS, with_call("[1]")),
    (ARGUMENTS, with_call(nested(200))),
    ("max_completion_tokens", {"max_completion_tokens": 999}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("modalities", {"modalities": ["text", "audio"]}),
    ("chat_template", {"chat_template": "{{ 1 }}"}),
    ("documents", {"documents": [{"text": "The template shows none."}]}),
    ("functions", {"functions": [{"name": "f"}]}),
    ("tools", {"tools": [WEATHER] * 1025}),
    ("tools", with_tool({"properties": {"a": {"type": "word"}}}) | {"tool_choice": "required"}),
    ("tools", with_tool({"properties": SELF_REFERRING}) | {"tool_choice": "required"}),
    ("tools[0]", with_tool(nested(65))),
    ("tools[0].function.name", {"tools": [{"function": {"name": "a>b"}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "absent"}}}),
    ("response_format", with_schema({"type": "word"})),
    ("response_format", with_schema({"$ref": "other.json"})),
    ("response_format", with_schema({"type": "word"}) | {"tools": [WEATHER]}),
    ("response_format", with_schema(nested(65))),
    ("response_format", with_schema({"description": "a" * 2**18})),
    ("response_format.json_schema.schema", with_schema(None)),
    ("min_tokens", with_schema({}) | {"min_tokens": 1}),
    ("chat_template_kwargs.chat_template", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
]
RESPONSES = [
    ("previous_response_id", {"previous_response_id": "resp_1"}),
    ("input", {"input": []}),
    ("prompt", {"prompt": {"id": "pmpt_1"}}),
    ("include[0]", {"include": ["message.output_text.logprobs"]}),
    ("input[0].role", {"input": [{"content": "Hi"}]}),
    ("input[0].type", {"input": [{"type": "computer_call", "id": "1"}]}),
    ("tools[0].type", {"tools": [{"type": "file_search"}]}),
]
CASES = [
    *(("/v1/completions", *case) for case in COMPLETIONS),
    *(("/v1/chat/completions", *case) for case in CHAT),
    *(("/v1/responses", *case) for case in RESPONSES),
    ("/tokenize", "prompt", {}),
    ("/detokenize", "tokens", {"tokens": [2048]}),
]


@pytest.mark.parametrize(("path", "param", "fields"), CASES)
def test_bad_input_gets_a_400_that_names_the_field_and_starts_nothing(api, path, param, fields):
    api.backend.max_model_len = 10**5 if param == "tools" else 1000
    response = api.http.post(path, json=VALID[path] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param), error
    assert error["message"].startswith(param) and error["type"] == "invalid_request_error"
    assert not api.backend.replies


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**5, b"1e999"],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_gets_a_400(api, body):
    response = api.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["message"][:8]) == (400, "The body")


def test_an_unknown_model_path_or_method_is_refused_in_the_apis_shape(api):
    responses = [
        api.http.post("/v1/completions", json={"model": "other", "prompt": "Hi"}),
        api.http.post("/v1/embeddings"),
        api.http.get("/v1/completions"),
    ]
    assert [response.status_code for response in responses] == [404, 404, 405]
    assert [r.json()["error"]["code"] for r in responses] == ["model_not_found", None, None]


def test_an_unexpected_failure_is_logged_without_the_prompt(api, caplog):
    prompt = "my private words"

    async def fail(generation):
        raise KeyError(prompt)

    api.backend.before_start = fail
    with caplog.at_level(logging.ERROR):
        response = api.http.post("/v1/completions", json={"prompt": prompt})
    assert response.status_code == 500
    assert response.headers["x-request-id"] in caplog.text and "KeyError" in caplog.text
    assert prompt not in caplog.text
