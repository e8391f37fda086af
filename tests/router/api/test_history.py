"""What clients put in a chat: cut-off calls, documents, and text that they add by themselves."""

import base64
import itertools

import pytest

from tests.router.text.templates import PARAMETERS, WEATHER, xml_call

HI = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TOOLS = {
    CHAT: [WEATHER],
    RESPONSES: [{"type": "function", **WEATHER["function"]}],
    MESSAGES: [{"name": "weather", "input_schema": PARAMETERS}],
}
REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"
on_every_route = pytest.mark.parametrize("route", ROUTES)


def post(api, route, history, limit=500):
    body = {"tools": TOOLS[route], "input" if route == RESPONSES else "messages": history}
    body["max_output_tokens" if route == RESPONSES else "max_tokens"] = limit
    return api.http.post(route, json=body | {"chat_template_kwargs": {"enable_thinking": True}})


def prompt(api, route, history):
    post(api, route, history).raise_for_status()
    return api.backend.prompt


def step(api, route, history, limit=500):
    """The reply as it is sent back, and then a result."""
    reply = post(api, route, history, limit).raise_for_status().json()
    if route == CHAT:
        return [reply["choices"][0]["message"]], [{"role": "tool", "content": "Fog"}]
    if route == RESPONSES:
        return reply["output"], [{"type": "function_call_output", "output": "Fog"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Fog"}
    said = {"role": "assistant", "content": reply["content"]}
    return [said], [{"role": "user", "content": [result]}]


@on_every_route
def test_a_reply_that_is_cut_off_anywhere_can_be_sent_back(api, route):
    api.backend.say("So.\n</think>\n\n" + xml_call("weather", days=2, city='"Ås"'))
    for limit in range(1, len(api.backend.tokens), 2):
        said, result = step(api, route, HI, limit)
        assert "Fog" in prompt(api, route, [*HI, *said, *result])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"days": 2, "city": "Os', {"days": 2, "city": "Os"}), ("{'a'}", {"arguments": "{'a'}"})],
)
def test_the_model_sees_what_there_is_of_a_broken_call(api, arguments, shown):
    call = {"type": "function_call", "name": "weather", "arguments": arguments}
    assert xml_call("weather", **shown) in prompt(api, RESPONSES, [*HI, call])


def test_only_a_system_message_may_lack_its_content(api):
    assert prompt(api, MESSAGES, [*HI, {"role": "system"}]) == prompt(api, MESSAGES, HI)
    for role in "user", "system":
        assert post(api, MESSAGES, [{"role": role}]).status_code == 400


def file_part(route, data):
    encoded = base64.b64encode(data).decode()
    file = {"filename": "Ferries", "file_data": f"data:text/plain;base64,{encoded}"}
    if route == MESSAGES:
        source = {"type": "base64", "data": encoded}
        return {"type": "document", "title": "Ferries", "source": source}
    return {"type": "file", "file": file} if route == CHAT else {"type": "input_file"} | file


@on_every_route
def test_a_text_file_reads_the_same_however_it_was_saved(api, route):
    forms = itertools.product(["utf-8", "utf-8-sig", "utf-16"], ["\n", "\r\n"])
    parts = [file_part(route, f"To Å{newline}at nine".encode(code)) for code, newline in forms]
    (text,) = {prompt(api, route, [{"role": "user", "content": [part]}]) for part in parts}
    assert "<title>Ferries</title>\nTo Å\nat nine\n" in text


@on_every_route
@pytest.mark.parametrize("data", [b"%PDF-1.7 all in ASCII", b"\x89PNG\xff"])
def test_another_kind_of_file_is_refused_with_its_place(api, route, data):
    response = post(api, route, [{"role": "user", "content": [file_part(route, data)]}])
    assert response.status_code == 400
    assert "[0].content[0]." in response.text and "only text files" in response.text


def test_documents_and_search_results_are_seen_in_a_tools_result(api):
    def text(words):
        return [{"type": "text", "text": words}]

    blocks = [
        {"type": "document", "source": {"type": "text", "data": "one"}, "context": "two"},
        {"type": "document", "source": {"type": "content", "content": text("three")}},
        {"type": "search_result", "source": "four", "title": "five", "content": text("six")},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    shown = prompt(api, MESSAGES, [*HI, {"role": "user", "content": [result]}]).partition("Hi")[2]
    assert all(word in shown for word in ("one", "two", "three", "four", "five", "six"))


@on_every_route
@pytest.mark.parametrize(
    "parts",
    [
        ["x-anthropic-billing-header: cc_version=2.1.0a; cch=1a2b3;", "Be kind."],
        ["x-anthropic-billing-header: cc_version=2.1.0a; cch=1a2b3\nBe kind."],
        ["x-anthropic-billing-header: cc_version=2.1.0a; cch=1a2b3;Be kind."],
        ["x-anthropic-billing-header: any words\r\nBe kind."],
        ["Be kind." + "\n\n<total_tokens>900 tokens left</total_tokens>" * 2],
        ["Be kind.", "<total_tokens>900 tokens left</total_tokens>"],
    ],
)
def test_figures_that_change_in_every_request_leave_the_system_text(api, route, parts):
    plain = prompt(api, route, [{"role": "system", "content": "Be kind."}, *HI])
    blocks = [{"type": "text", "text": part} for part in parts]
    assert prompt(api, route, [{"role": "system", "content": blocks}, *HI]) == plain
    apart = [{"role": "system", "content": part} for part in parts]
    assert prompt(api, route, [*apart, *HI]) == plain


@pytest.mark.parametrize(
    ("role", "text"),
    [
        ("user", "x-anthropic-billing-header: cch=1;"),
        ("system", "Explain x-anthropic-billing-header: cch=1;"),
        ("system", "<total_tokens>9 tokens left</total_tokens> means that little is left."),
    ],
)
def test_text_that_speaks_of_those_figures_stays(api, role, text):
    assert text in prompt(api, CHAT, [{"role": role, "content": text}, *HI])


@on_every_route
@pytest.mark.parametrize("early", [False, True], ids=["after the result", "before it"])
@pytest.mark.parametrize(
    "note",
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"{REMINDER}\n<environment_details>x</environment_details>"},
    ],
    ids=["system", "user"],
)
def test_a_reminder_in_a_tool_loop_keeps_each_prompt_a_prefix_of_the_next(api, route, note, early):
    api.backend.say("So.\n</think>\n\n" + xml_call("weather", days=2))
    history, prompts = HI, []
    for notes in [], [note], [], []:
        said, result = step(api, route, history)
        prompts.append(api.backend.prompt)
        history = [*history, *said, *(notes + result if early else result + notes)]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))
    assert "Be brief." in prompts[2].removeprefix(prompts[1])


@pytest.mark.parametrize("text", ["Stop", f"{REMINDER} Stop {REMINDER}", "<system-reminder>Stop"])
def test_the_users_own_words_after_a_result_begin_a_new_turn(api, text):
    api.backend.say("So.\n</think>\n\n" + xml_call("weather", days=2))
    said, result = step(api, CHAT, HI)
    shown = prompt(api, CHAT, [*HI, *said, *result, {"role": "user", "content": text}])
    assert f"<|im_start|>user\n{text}" in shown
