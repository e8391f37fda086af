"""Namespaces, custom tools, deferred tools and the provider's own, as coding agents send them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_router.api.custom_inputs import CustomInputs
from baton_router.api.options import ApiOptions
from baton_router.api.toolbox import Origin, Toolbox, custom_tool
from tests.router.api import test_messages, test_responses
from tests.router.text.templates import PARAMETERS, WEATHER, xml_call

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"type": "function", **WEATHER["function"]}
GROUP = {"type": "namespace", "name": "mcp__sky", "description": "Of the sky.", "tools": [FUNCTION]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
TEXT = '*** Begin\n-"é\\n"\t😀\n*** End'
THOUGHT = "So.\n</think>\n\n"
both_ways = pytest.mark.parametrize("ask", [test_responses.whole, test_responses.streamed])


def result_of(call):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done"}


@both_ways
def test_a_function_of_a_namespace_is_told_from_its_namesake_and_can_be_sent_back(api, ask):
    said = THOUGHT + xml_call("mcp__sky__weather", days=2) + xml_call("weather", days=3)
    api.backend.say(said)
    output = ask(api, input=HI, tools=[FUNCTION, GROUP]).output
    before = api.backend.prompt
    calls = [(call.name, call.namespace, json.loads(call.arguments)) for call in output[1:]]
    assert calls == [("weather", "mcp__sky", {"days": 2}), ("weather", None, {"days": 3})]
    assert "Of the sky." in before

    ask(api, input=[*HI, *output, *map(result_of, output[1:])], tools=[FUNCTION, GROUP])
    assert api.backend.prompt.startswith(before + said)


def test_tools_whose_joined_names_are_equal_stay_apart(api):
    api.backend.say(THOUGHT + xml_call("mcp__sky__weather_", days=2))
    tools = [FUNCTION | {"name": "mcp__sky__weather"}, GROUP]
    call = test_responses.whole(api, input=HI, tools=tools).output[1]
    assert (call.name, call.namespace) == ("weather", "mcp__sky")


@both_ways
def test_a_custom_tool_gets_plain_text_and_can_be_sent_back(api, ask):
    said = THOUGHT + xml_call("patch", input=TEXT)
    api.backend.say(said)
    tools = [PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}}]
    output = ask(api, input=HI, tools=tools).output
    before = api.backend.prompt
    assert (output[1].type, output[1].name, output[1].input) == ("custom_tool_call", "patch", TEXT)
    assert "start: HUNK" in before

    ask(api, input=[*HI, *output, result_of(output[1])], tools=tools)
    assert api.backend.prompt.startswith(before + said) and "Done<" in api.backend.prompt


def test_a_custom_tools_text_streams(api):
    api.backend.say(THOUGHT + xml_call("patch", input=TEXT))
    events = test_responses.whole(api, input=HI, tools=[PATCH], stream=True)
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == TEXT and len(deltas) > 5


def test_the_regex_of_a_custom_tool_is_enforced(api):
    format = {"type": "grammar", "syntax": "regex", "definition": "x[0-7]+"}
    test_responses.whole(api, input=HI, tools=[PATCH | {"format": format}])
    assert "x[0-7]+" in api.backend.generation.sampling.grammar


def test_the_chat_route_has_custom_tools_too(api):
    said = THOUGHT + xml_call("patch", input=TEXT) + xml_call("weather", days=2)
    api.backend.say(said)
    tools = [{"type": "custom", "custom": {"name": "patch"}}, WEATHER]
    reply = api.openai.chat.completions.create(model="m", messages=HI, tools=tools)
    before, message = api.backend.prompt, reply.choices[0].message
    custom, function = message.tool_calls
    assert (custom.custom.input, function.function.arguments) == (TEXT, '{"days": 2}')

    api.openai.chat.completions.create(model="m", messages=[*HI, message], tools=tools)
    assert api.backend.prompt.startswith(before + said)


def input_of(*fragments):
    toolbox = Toolbox(ApiOptions())
    toolbox.add(custom_tool("c", None, None, None), "tools[0]", Origin("c", type="custom"))
    inputs = CustomInputs(toolbox)
    pieces = inputs.convert([("call", "c")], False)
    for fragment in fragments:
        pieces += inputs.convert([("arguments", fragment)], False)
    return "".join(text for _, text in pieces[1:] + inputs.convert([], True))


@given(st.text(), st.booleans())
def test_a_custom_tools_text_is_the_same_wherever_its_escapes_are_cut(text, ascii):
    arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=ascii)
    assert input_of(arguments) == input_of(*arguments) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": "so", "input": "a"}', "a"),
        ('{"input": {"a": 1}}', '{"a": 1}'),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "\\d+\n\\ud800"}', "\\d+\n\\ud800"),
        ('{"input": "cut \\u00', "cut "),
        ("{}", ""),
    ],
)
def test_a_custom_call_that_the_model_gets_wrong_keeps_its_text(arguments, text):
    assert input_of(arguments) == input_of(*arguments) == text


def test_tools_that_the_provider_would_run_are_left_out_with_their_calls(api):
    test_responses.whole(api, input=HI, tools=[FUNCTION])
    plain = api.backend.prompt
    tools = [{"type": "web_search"}, FUNCTION, {"type": "image_generation"}]
    test_responses.whole(api, input=[*HI, {"type": "web_search_call", "id": "1"}], tools=tools)
    assert api.backend.prompt == plain

    test_messages.whole(api, tools=test_messages.TOOLS)
    plain = api.backend.prompt
    search = {"type": "web_search_20250305", "name": "web_search"}
    test_messages.whole(api, tools=[*test_messages.TOOLS, search])
    assert api.backend.prompt == plain


@both_ways
def test_a_tool_that_codex_searches_for_is_shown_where_it_is_found(api, ask):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    deferred = GROUP | {"tools": [FUNCTION | {"defer_loading": True}]}
    said = THOUGHT + xml_call("tool_search", query="rain")
    api.backend.say(said)
    output = ask(api, input=HI, tools=[search, deferred]).output
    before, call = api.backend.prompt, output[1]
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "rain"})
    assert "The forecast." not in before

    api.backend.say(THOUGHT + xml_call("mcp__sky__weather", city=7, days=2))
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [deferred]}
    call = ask(api, input=[*HI, *output, found], tools=[search]).output[1]
    assert api.backend.prompt.startswith(before + said) and "The forecast." in api.backend.prompt
    assert (call.namespace, json.loads(call.arguments)) == ("mcp__sky", {"city": "7", "days": 2})


def test_tools_in_the_input_are_listed_first_or_shown_in_their_place(api):
    def more(tool):
        return {"type": "additional_tools", "role": "developer", "tools": [tool]}

    test_responses.whole(api, input=HI, tools=[FUNCTION])
    plain = api.backend.prompt
    history = [more(GROUP | {"name": "functions", "description": ""}), *HI]
    test_responses.whole(api, input=history)
    assert api.backend.prompt == plain

    api.backend.say(THOUGHT + xml_call("patch", input="x"))
    history += [{"role": "assistant", "content": "Hello"}, more(PATCH), *HI]
    assert test_responses.whole(api, input=history).output[1].input == "x"
    assert api.backend.prompt.index("Hello") < api.backend.prompt.index("Edits files.")


def test_a_tool_that_claude_code_refers_to_is_shown_once_where_it_is_found(api):
    search = {"name": "find", "input_schema": {"type": "object"}}
    deferred = {"name": "weather", "description": "The forecast.", "input_schema": PARAMETERS}
    tools = [search, deferred | {"defer_loading": True}]
    said = xml_call("find", query="rain")
    api.backend.say(said)
    first = test_messages.whole(api, tools=tools[:1])
    before = api.backend.prompt

    references = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": references}
    history = [{"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    api.backend.say(xml_call("weather", city=7))
    second = test_messages.whole(api, [*HI, *history], tools=tools)
    assert api.backend.prompt.startswith(before + said)
    assert api.backend.prompt.count("The forecast.") == 1
    assert second.content[0].input == {"city": "7"}

    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    test_messages.whole(api, tools=[hosted, *tools])
    assert "The forecast." in api.backend.prompt  # since nothing could find it


def test_the_model_sees_a_tools_example_inputs(api):
    tool = test_messages.TOOLS[0] | {"input_examples": [{"city": "Tromsø"}]}
    test_messages.whole(api, tools=[tool])
    assert "Tromsø" in api.backend.prompt


def test_a_system_message_can_add_and_remove_tools(api):
    added = {"type": "tool_definition", "definition": {"name": "tides", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    history = [*HI, {"role": "system", "content": changes}]
    test_messages.whole(api, history, tools=test_messages.TOOLS, tool_choice={"type": "any"})
    grammar = api.backend.generation.sampling.grammar
    assert "tides" in grammar and "weather" not in grammar
    assert '"tides"' in api.backend.prompt.partition("Hi")[2]
