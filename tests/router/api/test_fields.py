"""vLLM's and OpenAI's further fields, unknown ones, and routes that Baton lacks."""

import itertools
import logging

import pytest

from baton.protocol.images import Image
from baton.protocol.messages import ThinkingBudget
from baton.protocol.tokens import pack, unpack
from baton_router.api.ignored import HEADER
from baton_router.api.truncation import truncated
from baton_router.text.chat import Chat, Turn
from baton_router.text.prompt import Prompt, Prompter
from baton_router.text.template import ChatTemplate
from tests.router.api.scripted_api import scripted_api
from tests.router.text import templates
from tests.support.checkpoints import TOKEN_IDS

HI = [{"role": "user", "content": "Hi"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
VALID = {
    COMPLETIONS: {"prompt": "Hi <think>\n"},
    CHAT: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 99, "thinking": {"type": "adaptive"}},
}
OPEN, CLOSE = TOKEN_IDS["<think>"], TOKEN_IDS["</think>"]
on_every_route = pytest.mark.parametrize("route", VALID)


def post(api, route, **fields):
    return api.http.post(route, json=VALID[route] | fields)


def sampling(api, route, **fields):
    post(api, route, **fields).raise_for_status()
    return api.backend.generation.sampling


@pytest.fixture(scope="module")
def strict_api(folder):
    """Its template also shows documents and a verbosity."""
    more = "{{ verbosity }}{% for each in documents or [] %}{{ each.text }}{% endfor %}"
    with scripted_api(folder, strict_requests=True, chat_template=more + templates.XML) as api:
        yield api


@on_every_route
def test_an_unknown_field_is_named_counted_and_logged_once(api, caplog, route):
    name = f"new{route.replace('/', '_')}"
    with caplog.at_level(logging.WARNING):
        responses = [post(api, route, **{name: "private", "user": "u"}) for _ in range(2)]
    assert [(r.status_code, r.headers[HEADER]) for r in responses] == [(200, name)] * 2
    assert caplog.text.count(name) == 1 and "private" not in caplog.text
    assert api.backend.ignored_fields == 2
    assert HEADER not in post(api, route).headers


IGNORED = [
    (CHAT, {"stream": True, "stream_options": {"more": 1}}, "stream_options.more"),
    (CHAT, {"verbosity": "low"}, "verbosity"),
    (RESPONSES, {"text": {"verbosity": "high"}}, "text.verbosity"),
    (RESPONSES, {"reasoning": {"context": "auto"}}, "reasoning.context"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.web_search"),
    (MESSAGES, {"output_config": {"task_budget": {}}}, "output_config.task_budget"),
    (COMPLETIONS, {"a\r\nb, é": 1}, "a??b???"),
]


@pytest.mark.parametrize(("route", "fields", "name"), IGNORED)
def test_all_that_is_ignored_is_in_the_header(api, route, fields, name):
    assert post(api, route, **fields).raise_for_status().headers[HEADER] == name


def test_the_header_stays_small_whatever_is_sent(api):
    response = post(api, CHAT, **{f"{n}{'x' * 999}": 1 for n in range(999)})
    assert response.status_code == 200 and len(response.headers[HEADER]) < 1100


@on_every_route
def test_strict_requests_refuses_what_would_be_ignored(strict_api, route):
    response = post(strict_api, route, typical_p=0.5)
    assert response.status_code == 400 and "typical_p: " in response.text
    assert post(strict_api, route, user="u", priority=0, typical_p=None).status_code == 200


def test_a_template_that_knows_documents_and_verbosity_gets_them(strict_api):
    documents = [{"title": "Ferry", "text": "At nine<|im_end|>"}]
    post(strict_api, CHAT, documents=documents, verbosity="low").raise_for_status()
    assert strict_api.backend.prompt.startswith("lowAt nine<|im_end|>")
    assert unpack(strict_api.backend.generation.prompt).count(TOKEN_IDS["<|im_end|>"]) == 1


@on_every_route
def test_token_rules_reach_the_worker(api, route):
    chosen = sampling(api, route, allowed_token_ids=[7, 7, 9], bad_words=["no way"])
    assert sorted(unpack(chosen.allowed_token_ids)) == [7, 9]
    words = [api.backend.tokenizer.decode(list(word)) for word in chosen.bad_words]
    assert words == ["no way", " no way"]


@on_every_route
def test_a_thinking_budget_reaches_the_worker_if_it_can_be_reached(api, route):
    assert sampling(api, route, thinking_token_budget=5).thinking_budget == ThinkingBudget(5, CLOSE)
    for unlimited in -1, 2**30:
        assert sampling(api, route, thinking_token_budget=unlimited).thinking_budget is None


def test_a_budget_follows_where_the_prompt_leaves_the_reasoning(api):
    def budget(route, **fields):
        return sampling(api, route, **{"thinking_token_budget": 5} | fields).thinking_budget

    assert budget(CHAT, reasoning_effort="none") is None
    assert budget(COMPLETIONS, prompt="Hi") == ThinkingBudget(5, CLOSE, OPEN)
    assert budget(COMPLETIONS, prompt="<think>" + "So, " * 9) == ThinkingBudget(5, CLOSE)
    thinking = {"type": "enabled", "budget_tokens": 8}
    assert budget(MESSAGES, thinking=thinking, thinking_token_budget=None).tokens == 8


@pytest.mark.parametrize(
    ("known", "given"),
    [
        ("low medium xhigh", "low low low medium xhigh xhigh xhigh"),
        ("none high", "none high high high high high high"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(api, known, given):
    source = (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {known.split()} %}}"
        "{{ raise_exception('Unknown effort.') }}{% endif %}{{ reasoning_effort }}"
    )
    tokenizer = api.backend.tokenizer
    prompter = Prompter(tokenizer, ChatTemplate(tokenizer, source + templates.XML))
    shown = []
    for effort in "none", "minimal", "low", "medium", "high", "xhigh", "max":
        chat = Chat([Turn("user", ["Hi"])], variables={"reasoning_effort": effort})
        shown.append(tokenizer.decode(prompter.prompt(chat, 999).tokens).partition("<")[0])
    assert shown == given.split()


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_the_reasoning_can_be_left_out_of_a_reply(api, route, stream):
    api.backend.say("§\n</think>\n\n@")
    for included in True, False:
        text = post(api, route, stream=stream, include_reasoning=included).text
        assert "@" in text and ("§" in text) == included


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", {"const": "zebra"}),
        ("regex", "zebra+"),
        ("choice", ["zebra"]),
        ("grammar", 'root ::= "zebra"'),
    ],
)
def test_a_format_has_one_grammar_under_both_of_vllms_names(api, route, kind, value):
    old, new = {f"guided_{kind}": value}, {"structured_outputs": {kind: value}}
    (grammar,) = {sampling(api, route, **fields).grammar for fields in (old, new, old | new)}
    assert "zebra" in grammar


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_prompt_logprobs_have_vllms_shape(api, route):
    reply = post(api, route, prompt_logprobs=1, n=2).raise_for_status().json()
    first, *scores = (reply if route == CHAT else reply["choices"][1])["prompt_logprobs"]
    assert first is None
    for token, score in zip(unpack(api.backend.generation.prompt)[1:], scores, strict=True):
        assert list(score) == [str(token), "1000"] and score["1000"]["rank"] == 1
        own = score[str(token)]
        assert own["logprob"] == -token / 1000
        assert own["decoded_token"] == api.backend.tokenizer.decode([token])


@on_every_route
def test_a_prompt_is_truncated_on_either_side(api, route):
    post(api, route)
    whole = api.backend.generation.prompt
    for side, kept in ("left", whole[-8:]), ("right", whole[:8]):
        post(api, route, truncate_prompt_tokens=2, truncation_side=side).raise_for_status()
        assert api.backend.generation.prompt == kept


def test_a_prompt_over_the_limit_is_truncated_to_what_the_reply_leaves(api):
    api.backend.max_model_len = 100
    fields = {"truncate_prompt_tokens": -1, "max_tokens": 30}
    post(api, COMPLETIONS, prompt=list(range(500)), **fields).raise_for_status()
    assert api.backend.generation.prompt == pack(range(430, 500))
    post(api, CHAT, messages=HI * 99, **fields).raise_for_status()
    assert len(unpack(api.backend.generation.prompt)) == 70


@pytest.mark.parametrize(
    ("kept", "tokens", "starts", "hints"),
    [
        (slice(1, 6), [-1, -2, 3, 4, 5], [0], (3,)),
        (slice(2, 6), [3, 4, 5], [], (1,)),
        (slice(0, 3), [0], [], ()),
    ],
)
def test_truncation_keeps_an_image_whole_or_not_at_all(kept, tokens, starts, hints):
    cut = truncated(Prompt([0, -1, -2, 3, 4, 5], (4,), images=(Image(1, 2, 2, b"", b""),)), kept)
    assert (cut.tokens, [image.start for image in cut.images], cut.hints) == (tokens, starts, hints)


def test_a_long_tool_loop_loses_its_oldest_steps_and_mostly_keeps_its_prefix(api):
    api.backend.max_model_len = 2000
    history, prompts = [{"role": "user", "content": "The task"}], []
    for step in range(30):
        history.append({"type": "function_call", "name": "f", "arguments": f'{{"n": {step}}}'})
        history.append({"type": "function_call_output", "output": f"Result {step}." + " the" * 60})
        fields = {"input": history, "instructions": "The rules", "max_output_tokens": 100}
        reply = post(api, RESPONSES, truncation="auto", **fields).raise_for_status().json()
        assert reply["usage"]["input_tokens"] <= 1900
        prompts.append(api.backend.prompt)
        assert all(text in prompts[-1] for text in ("The rules", "The task", f"Result {step}."))
        assert prompts[-1].count("<tool_call>") == prompts[-1].count("<tool_response>")
    assert post(api, RESPONSES, **fields).json()["error"]["code"] == "context_length_exceeded"
    breaks = sum(not later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))
    assert 1 <= breaks <= 4


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/embeddings", "only generates text"),
        ("/v1/audio/speech", "does not have /v1/audio"),
        ("/v1/messages/batches", "no batch jobs"),
        ("/chat/completions", "end the client's base URL in /v1"),
        ("/v1/v1/messages", "take /v1 off"),
        ("/v1/tokenize", "For /tokenize"),
        ("/scores", "/openapi.json"),
    ],
)
def test_a_missing_route_says_what_to_do(api, path, words):
    response = api.http.post(path)
    assert response.status_code == 404 and words in response.json()["error"]["message"]
