"""Stored responses: chains of them, and the routes that read and delete them."""

import asyncio
import os
from types import SimpleNamespace

import openai
import pytest

from baton_router.api.stored.records import key_of
from baton_router.options import RouterOptions
from baton_router.stores.choice import open_store
from baton_router.stores.memory import MemoryStore
from baton_router.stores.store import Write
from tests.router.api.scripted_api import openai_client, scripted_api
from tests.router.api.test_responses import TOOLS, streamed, whole
from tests.router.text.templates import xml_call

PLAIN = {"reasoning": {"effort": "none"}}


@pytest.fixture(scope="module")
def small(folder):
    store, limits = MemoryStore(2**16, 600), {"max_body_bytes": 2**16, "max_messages": 5}
    with scripted_api(folder, store=store, api_key=("none", "other"), **limits) as api:
        api.store = store
        yield api


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **fields)
    return raised.value


def answer_to(response):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Fog"}


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_chain_has_the_prompts_of_a_client_that_sends_the_whole_chat(api, ask):
    api.backend.say("Look.\n</think>\n\nWait." + xml_call("weather", city="Oslo", days=2))
    chat, new, previous = [{"role": "user", "content": "Oslo?"}], "Oslo?", None
    for step in range(3):
        fields = {"tools": TOOLS, "instructions": f"Step {step}."}
        whole(api, input=chat, store=False, **fields)
        expected = api.backend.prompt
        reply = ask(api, input=new, previous_response_id=previous, **fields)
        assert api.backend.prompt == expected
        assert (reply.store, reply.previous_response_id) == (True, previous)
        if previous:  # each holds the whole chat
            api.openai.responses.delete(previous)
        new, previous = [answer_to(reply)], reply.id
        chat += [*reply.output, *new]


def test_a_reference_stands_for_an_item_of_a_stored_response(api):
    api.backend.say("Look.\n</think>\n\nWait." + xml_call("weather", city="Oslo"))
    first, question = whole(api, input="Oslo?", tools=TOOLS), {"role": "user", "content": "Oslo?"}
    whole(api, input=[question, *first.output, answer_to(first)], tools=TOOLS)
    expected = api.backend.prompt
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    whole(api, input=[question, *references, answer_to(first)], tools=TOOLS)
    assert api.backend.prompt == expected
    for unknown in "msg_1", first.output[0].id + "7":
        error = refusal(whole, api, input=[question, {"type": "item_reference", "id": unknown}])
        assert (error.status_code, error.param) == (404, "input[1].id")


def test_a_response_is_read_back_as_it_was_given_until_it_is_deleted(api):
    given = api.http.post("/v1/responses", json={"input": "Hi", "metadata": {"a": "é"}}).json()
    path = f"/v1/responses/{given['id']}"
    assert api.http.get(path).json() == given
    assert api.http.delete(path).json() == {
        "id": given["id"],
        "object": "response",
        "deleted": True,
    }
    assert [api.http.get(path).status_code, api.http.delete(path).status_code] == [404, 404]
    error = refusal(whole, api, input="Go on", previous_response_id=given["id"])
    assert (error.status_code, error.code) == (400, "previous_response_not_found")


def test_a_client_can_have_nothing_stored(api):
    reply = whole(api, input="Hi", store=False)
    assert not reply.store and refusal(api.openai.responses.retrieve, reply.id).status_code == 404
    assert refusal(whole, api, input="Hi", store=False, background=True).param == "store"


def test_input_items_come_in_pages_in_either_order_and_with_the_chat_before(api):
    first = whole(api, input="0", **PLAIN)
    more = [{"role": "user", "content": str(n), "id": "the same"} for n in range(1, 6)]
    second = whole(api, input=more, previous_response_id=first.id, **PLAIN)
    list_items = api.openai.responses.input_items.list
    rising = list(list_items(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in rising] == ["0", "Hello", *"12345"]
    assert (rising[1].id, rising[2].id) == (first.output[0].id, "the same")
    assert list(list_items(second.id, limit=3)) == rising[::-1]
    for name, value in ("after", "nothing"), ("limit", 101), ("order", "up"):
        assert refusal(list_items, second.id, **{name: value}).param == name


def test_only_a_background_response_is_streamed_again_or_cancelled(api):
    responses, id = api.openai.responses, whole(api, input="Hi").id
    assert "background: true" in refusal(responses.retrieve, id, stream=True).message
    assert "background: true" in refusal(responses.cancel, id).message
    assert refusal(responses.retrieve, id, starting_after=1).param == "starting_after"


def test_a_response_is_seen_only_by_the_key_that_made_it(small):
    made = whole(small, input="Hi", **PLAIN)
    other = openai_client(small.url, "other").responses
    for call in other.retrieve, other.delete, other.cancel, other.input_items.list:
        assert refusal(call, made.id).status_code == 404
    assert refusal(other.create, input="Hi", previous_response_id=made.id).status_code == 400
    assert refusal(other.create, input=[{"id": made.output[0].id}]).status_code == 404
    shown = {"x-api-key": "none", "authorization": "Bearer wrong"}
    assert small.http.get(f"/v1/responses/{made.id}", headers=shown).status_code == 200


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_request_that_would_push_out_the_others_is_served_and_not_stored(small, ask):
    earlier, large = whole(small, input="Hi"), {"noise": os.urandom(5000).hex()}
    assert not ask(small, input="Hi", metadata=large).store
    assert refusal(whole, small, input="Hi", metadata=large, background=True).status_code == 413
    assert small.openai.responses.retrieve(earlier.id) == earlier


def test_a_requests_limits_hold_for_the_whole_chat(small):
    first = whole(small, input="a " * 20_000)
    error = refusal(whole, small, input="a " * 20_000, previous_response_id=first.id)
    assert error.status_code == 413 and "--max-body-bytes" in error.message
    four = [{"role": "user", "content": "a"}] * 4
    assert "--max-messages" in str(refusal(whole, small, input=four, previous_response_id=first.id))


def test_a_record_of_a_later_format_is_refused_by_name(folder):
    key = key_of(SimpleNamespace(scope={"baton.caller": b""}), "resp_1")
    store = MemoryStore(2**16, 600)
    asyncio.run(store.write(Write(key, "", {"format": b"2", "response": b"?"}, last=True)))
    with scripted_api(folder, store=store) as later:
        error = refusal(later.openai.responses.retrieve, "resp_1")
    assert error.status_code == 409 and "format 2" in error.message


def test_with_storing_off_a_reply_says_so_and_what_needs_it_names_the_flag(folder):
    with scripted_api(folder, store=open_store(RouterOptions(store_responses=False))) as api:
        reply = whole(api, input="Hi", store=True)
        errors = [refusal(api.openai.responses.retrieve, reply.id)]
        errors.append(refusal(whole, api, input="Hi", previous_response_id=reply.id))
        errors.append(refusal(whole, api, input="Hi", background=True))
    assert not reply.store and all("--no-store-responses" in error.message for error in errors)
