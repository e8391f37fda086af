"""The server's own defaults for sampling and for the chat template."""

import logging

import pytest

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import ModelOptions
from baton_router.api.defaults import choose_sampling
from baton_router.api.options import ApiOptions
from baton_router.api.served import Served
from tests.router.api.scripted_api import scripted_api

MESSAGES = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 500},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 500},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 500},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 500},
}


@pytest.fixture(scope="module")
def tuned(folder):
    sampling = {"top_p": "0.8", "frequency_penalty": 0.5, "max_new_tokens": 40}
    with scripted_api(
        folder,
        override_generation_config=sampling,
        default_chat_template_kwargs={"enable_thinking": False},
    ) as api:
        yield api


@pytest.fixture(scope="module")
def source(folder):
    return resolve(ModelOptions(model=str(folder)), weights=False)


def send(api, route, **fields):
    api.http.post(route, json={"model": "m"} | ROUTES[route] | fields).raise_for_status()
    return api.backend.generation.sampling


@pytest.mark.parametrize("route", ROUTES)
def test_overrides_join_the_models_defaults_and_limit_every_reply(tuned, route):
    chosen = send(tuned, route)
    assert (chosen.temperature, chosen.top_k) == (0.6, 20)
    assert (chosen.top_p, chosen.frequency_penalty, chosen.max_tokens) == (0.8, 0.5, 40)


def test_a_requests_own_values_win(tuned):
    chosen = send(tuned, "/v1/chat/completions", top_p=1, frequency_penalty=0, max_tokens=7)
    assert (chosen.top_p, chosen.frequency_penalty, chosen.max_tokens) == (1, 0, 7)


@pytest.mark.parametrize(
    ("route", "fields", "thinks"),
    [
        ("/v1/chat/completions", {}, False),
        ("/v1/chat/completions", {"chat_template_kwargs": {"other": 1}}, False),
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ("/v1/chat/completions", {"reasoning_effort": "high"}, True),
        ("/v1/responses", {}, False),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, True),
    ],
)
def test_template_defaults_hold_unless_the_request_says_otherwise(tuned, route, fields, thinks):
    send(tuned, route, **fields)
    assert tuned.backend.prompt.endswith("<think>\n" if thinks else "</think>\n\n")


def test_tokenize_counts_the_prompt_that_a_chat_gets(tuned):
    send(tuned, "/v1/chat/completions")
    tokens = tuned.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    assert tuned.backend.tokenizer.decode(tokens) == tuned.backend.prompt


def test_the_models_defaults_can_be_dropped_or_replaced(source, tmp_path):
    def choose(**options):
        return choose_sampling(source, ApiOptions(**options))

    assert choose(generation_config="vllm") == ({}, None)
    assert choose(override_generation_config={"top_k": None}) == ({"temperature": 0.6}, None)
    file = tmp_path / "generation_config.json"
    file.write_text('{"do_sample": false, "max_new_tokens": 9}', encoding="utf-8-sig")
    assert choose(generation_config=str(tmp_path)) == ({"temperature": 0, "max_tokens": 9}, 9)
    warmer = choose(generation_config=str(file), override_generation_config={"temperature": 1})
    assert warmer == ({"temperature": 1, "max_tokens": 9}, 9)


def test_the_defaults_in_force_are_logged_and_so_is_a_key_without_effect(source, caplog):
    caplog.set_level(logging.INFO)
    choose_sampling(source, ApiOptions(override_generation_config={"min_p": 0.1, "max_tokens": 5}))
    assert "temperature 0.6, top_k 20, top_p 1.0, min_p 0.1, " in caplog.text
    assert "Ignoring max_tokens in --override-generation-config" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"override_generation_config": {"top_p": 80}}, "sets top_p to 80: Expected float <= 1"),
        ({"override_generation_config": {"temperature": "low"}}, "sets temperature to 'low'"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "sets max_new_tokens to 0"),
        ({"generation_config": "nowhere"}, "give auto, vllm, or a folder"),
        ({"default_chat_template_kwargs": {"tools": []}}, "the name tools is reserved"),
        (
            {
                "chat_template": "{{ raise_exception('No.') if odd }}{{ messages[0].content }}",
                "default_chat_template_kwargs": {"odd": True},
            },
            r"refuses --default-chat-template-kwargs \(No\.\)",
        ),
    ],
)
def test_a_default_that_would_fail_every_request_stops_the_start(source, options, message):
    with pytest.raises(SetupError, match=message):
        Served(source, ApiOptions(**options), None)
