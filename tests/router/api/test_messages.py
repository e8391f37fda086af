import anthropic
import pytest

from baton_router.generation import GenerationError
from tests.router.text.templates import PARAMETERS, xml_call

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def whole(api, messages=HI, **fields):
    return api.anthropic.messages.create(model="m", max_tokens=2000, messages=messages, **fields)


def streamed(api, messages=HI, **fields):
    with api.anthropic.messages.stream(
        model="m", max_tokens=2000, messages=messages, **fields
    ) as s:
        return s.get_final_message()


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_sends_back_exactly_what_the_model_wrote(api, ask):
    fields = {"tools": TOOLS, "thinking": THINKING, "system": [{"type": "text", "text": "Brief."}]}
    said = "Look.\n</think>\n\nWait." + xml_call("weather", city="Oslo", days=2)
    api.backend.say(said)
    first = ask(api, **fields)
    before = api.backend.prompt
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Look.", "Wait.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Oslo", "days": 2})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Fog", "is_error": True}
    history = [*HI, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    api.backend.say("So.\n</think>\n\nSorry.")
    second = ask(api, history, **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Sorry.", "end_turn")
    assert "Brief." in before and "Error: Fog<" in api.backend.prompt
    assert api.backend.prompt.startswith(before + said + "<|im_end|>")

    counted = api.anthropic.messages.count_tokens(model="m", messages=history, **fields)
    usage = second.usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.output_tokens == len(api.backend.tokens)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_stop_sequence_is_named_and_thinking_is_off_unless_asked_for(api, ask):
    reply = ask(api, stop_sequences=["ll"])
    assert [block.text for block in reply.content] == ["He"]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "ll")


def test_a_last_message_of_the_assistant_is_continued(api):
    whole(api, [*HI, {"role": "assistant", "content": "{"}])
    assert api.backend.prompt.endswith("{")


def test_max_tokens_is_lowered_to_what_the_context_leaves(api):
    api.backend.max_model_len = 100
    usage = whole(api).usage
    prompt = usage.input_tokens + usage.cache_read_input_tokens
    assert api.backend.generation.sampling.max_tokens == 100 - prompt


def test_errors_have_anthropics_shape(api):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        whole(api, [{"role": "user", "content": [image]}])
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["message"].startswith("messages[0].content[0].source:")

    api.backend.fail_at_end = GenerationError(503, "No worker is left.")
    with pytest.raises(anthropic.APIStatusError, match="No worker is left"):
        streamed(api)
