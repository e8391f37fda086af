import json

import pytest

from baton_router.generation import GenerationError
from tests.router.text.templates import WEATHER, xml_call

TOOLS = [{"type": "function", **WEATHER["function"]}]


def whole(api, **fields):
    return api.openai.responses.create(model="m", **fields)


def streamed(api, **fields):
    with api.openai.responses.stream(model="m", **fields) as stream:
        events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        reply = stream.get_final_response()
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == reply.output_text
    return reply


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_sends_back_exactly_what_the_model_wrote(api, ask):
    said = "Look.\n</think>\n\nWait." + xml_call("weather", city="Oslo", days=2)
    api.backend.say(said)
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]}]
    first = ask(api, input=history, instructions="Be brief.", tools=TOOLS)
    before = api.backend.prompt
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look.", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo", "days": 2})

    history += [
        *first.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Fog"},
    ]
    api.backend.say("So.\n</think>\n\nFoggy.")
    second = ask(api, input=history, instructions="Be brief.", tools=TOOLS)
    assert (second.output_text, second.status) == ("Foggy.", "completed")
    assert second.usage.output_tokens == len(api.backend.tokens)
    assert "Be brief." in before and "Fog<" in api.backend.prompt
    assert api.backend.prompt.startswith(before + said + "<|im_end|>")


def test_a_reply_cut_off_by_the_limit_is_incomplete(api):
    reply = whole(api, input="Hi", max_output_tokens=1)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in reply.output] == [("reasoning", "incomplete")]


def test_a_format_becomes_a_grammar(api):
    format = {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}
    whole(api, input="Hi", text={"format": format}, reasoning={"effort": "none"})
    sampling = api.backend.generation.sampling
    assert "integer" in sampling.grammar and sampling.grammar_after is None


def test_a_stream_that_fails_ends_in_a_failed_response(api):
    api.backend.fail_at_end = GenerationError(503, "No worker is left.")
    *_, last = whole(api, input="Hi", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "No worker is left.")
