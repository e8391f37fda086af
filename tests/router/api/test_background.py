"""Background responses, on two routers with one Redis. tests/chaos kills a real router."""

import contextlib
import os
from itertools import islice

import openai
import pytest
from redis import Redis

from baton_router.api.stored import background, event_log, following
from baton_router.generation import GenerationError, ShuttingDown
from baton_router.stores import redis
from baton_router.stores.memory import MemoryStore
from tests.router.api.scripted_api import scripted_api
from tests.router.api.test_responses import TOOLS, whole
from tests.router.api.test_stored import refusal
from tests.router.text.templates import xml_call
from tests.support.servers import start_redis, wait_until

SAID = "Look für 東京.\n</think>\n\nWait a bit." + xml_call("weather", city="Oslo", days=2)
ASKED = {"input": "Oslo?", "tools": TOOLS, "background": True}


@pytest.fixture(scope="module", autouse=True)
def quick():
    with pytest.MonkeyPatch.context() as patch:
        for module in event_log, following:
            patch.setattr(module, "WRITE_S", 0.005)
        patch.setattr(event_log, "RENEW_S", 0.05)
        patch.setattr(background, "WATCH_S", 0.02)
        yield


@pytest.fixture(scope="module")
def server():
    with start_redis() as process, Redis(port=process.port, host="127.0.0.1") as process.client:
        yield process


@contextlib.contextmanager
def router(folder, server, **options):
    with scripted_api(folder, store=redis.RedisStore(server.url, 2**24, 600), **options) as api:
        api.backend.say(SAID)
        yield api


@pytest.fixture(scope="module")
def pair(folder, server):
    with router(folder, server) as first, router(folder, server) as second:
        yield first, second


@pytest.fixture
def routers(pair):
    for api in pair:
        api.backend.reset()
        api.backend.say(SAID)
    yield pair
    wait_until(lambda: all(reply.closed for api in pair for reply in api.backend.replies))


def begun(api, tokens=12, events=6):
    """A stream whose model has paused, and its first events."""
    api.backend.pause_at = tokens
    stream = whole(api, stream=True, **ASKED)
    return stream, list(islice(stream, events))


def rest(api, events):
    after = events[-1].sequence_number
    return api.openai.responses.retrieve(events[0].response.id, stream=True, starting_after=after)


def ended(api, id):
    def response():
        found = api.openai.responses.retrieve(id)
        return found.status not in ("queued", "in_progress") and found

    return wait_until(response)


def assert_whole(events, api):
    """Each event is there once, and they are those of a stream that nothing disturbed."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.response.status for event in events[:3]] == ["queued", "queued", "in_progress"]
    api.backend.pause_at, api.backend.fail_at_end = 10**6, None
    plain = list(whole(api, stream=True, **ASKED | {"background": False}))

    def said(events):
        return [(event.type, getattr(event, "delta", None)) for event in events]

    assert said(events[2:]) == said(plain[1:])
    response = events[-1].response
    assert response.usage == plain[-1].response.usage
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in response.output]
    assert api.openai.responses.retrieve(response.id) == response


def test_it_is_queued_at_once_runs_with_no_client_and_can_be_chained_once_it_has_ended(api):
    api.backend.say(SAID)
    api.backend.pause_at = 3
    queued = whole(api, **ASKED)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    wait_until(lambda: api.openai.responses.retrieve(queued.id).status == "in_progress")
    assert "still running" in str(refusal(whole, api, input="So?", previous_response_id=queued.id))
    api.backend.pause_at = 10**6
    assert ended(api, queued.id).output_text == "Wait a bit."
    assert api.openai.responses.cancel(queued.id).status == "completed"
    whole(api, input="So?", previous_response_id=queued.id)
    assert "Wait a bit." in api.backend.prompt
    with api.openai.responses.stream(response_id=queued.id) as stream:
        assert stream.get_final_response().output_text == "Wait a bit."


def test_a_client_goes_on_through_another_router_from_any_event(routers):
    first, second = routers
    stream, events = begun(first)
    stream.close()
    continued = rest(second, events)
    first.backend.pause_at = 10**6
    events += continued
    assert not second.backend.replies
    assert_whole(events, second)
    for seen in range(1, len(events) + 1, 5):
        assert list(rest(second, events[:seen])) == events[seen:]
    assert list(rest(second, events)) == []


@pytest.mark.parametrize("tokens", [0, 5, 9, 30])
def test_another_router_goes_on_from_the_tokens_of_one_that_stops(routers, folder, server, tokens):
    first, second = routers
    first.backend.ready = False
    second.backend.tokens_per_delta = 3
    with router(folder, server) as stopping:
        stream, events = begun(stopping, tokens, events=2)
        stream.close()
        wait_until(lambda: stopping.backend.replies and stopping.backend.replies[0].sent == tokens)
    events += rest(first, events)
    was, (reply,) = stopping.backend.generation, second.backend.replies
    now = reply.generations[0]
    # The last ones may have given no event yet, as the first bytes of a character do not.
    assert tokens - 2 <= sum(len(delta.tokens) for delta in now.progress.deltas) <= tokens
    if tokens:
        assert (now.sampling, now.progress.fingerprint) == (was.sampling, reply.fingerprint)
    assert_whole(events, second)


def test_the_end_of_a_drain_is_an_error_of_the_connection_and_not_of_the_response(routers):
    first, second = routers
    first.backend.ready, first.backend.fail_at_end = False, ShuttingDown()
    events = []
    with pytest.raises(openai.APIError, match="shutting down"):
        for event in whole(first, stream=True, **ASKED):
            events.append(event)
    assert_whole([*events, *rest(second, events)], second)


def test_a_router_that_would_give_other_events_fails_the_response(routers, folder, server):
    first, second = routers
    first.backend.ready = second.backend.ready = False
    with router(folder, server, reasoning_parser="none"):
        with router(folder, server) as stopping:
            stream, events = begun(stopping, 30, events=20)
            stream.close()
        events += rest(first, events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "reads its tokens differently" in events[-1].response.error.message


def test_a_response_that_has_outlived_too_many_routers_fails(routers, server, monkeypatch):
    monkeypatch.setattr(background, "MOST_LOSSES", 0)
    first, second = routers
    stream, events = begun(first)
    running = "baton:responses:running:1"
    (key,) = server.client.zrange(running, 0, -1)
    server.client.hset(b"baton:responses:" + key, "holder", "a router that is dead by now")
    server.client.zadd(running, {key: 0})
    *_, last = stream
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "routers were lost" in ended(second, events[0].response.id).error.message


@pytest.mark.parametrize("where", ["memory", "this router", "another router"])
def test_a_cancel_stops_the_model_ends_the_stream_and_keeps_finished_items(api, routers, where):
    runs = api if where == "memory" else routers[0]
    cancels = routers[1] if where == "another router" else runs
    runs.backend.say(SAID)
    stream, events = begun(runs, len(runs.backend.tokens) - 3)
    while events[-1].type != "response.function_call_arguments.delta":
        events.append(next(stream))
    cancelled = cancels.openai.responses.cancel(events[0].response.id)
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "Wait a bit.")
    events += stream
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response == cancelled == runs.openai.responses.cancel(cancelled.id)
    wait_until(lambda: runs.backend.replies[0].closed)


def test_a_delete_stops_the_model_for_good(routers):
    first, second = routers
    stream, events = begun(first)
    second.openai.responses.delete(id := events[0].response.id)
    with pytest.raises(openai.APIError, match="deleted"):
        list(stream)
    wait_until(lambda: first.backend.replies[0].closed)
    assert refusal(second.openai.responses.retrieve, id).status_code == 404


def test_a_failure_is_stored(routers):
    first, second = routers
    first.backend.fail_at_end = GenerationError(503, "No worker is left.")
    failed = ended(second, whole(first, **ASKED).id)
    assert (failed.status, failed.error.message) == ("failed", "No worker is left.")


def test_running_responses_that_fill_the_store_get_new_ones_refused(folder):
    with scripted_api(folder, store=MemoryStore(2**16, 600)) as api:
        api.backend.pause_at = 0
        body = ASKED | {"metadata": {"noise": os.urandom(2000).hex()}}
        statuses = [api.http.post("/v1/responses", json=body).status_code for _ in range(12)]
        assert statuses[0] == 200 and statuses[-1] == 429
        api.backend.pause_at = 10**6
        wait_until(lambda: api.http.post("/v1/responses", json=body).status_code == 200)


def test_serving_goes_on_without_redis_and_a_running_response_is_written_there_anew(folder):
    with start_redis() as server, router(folder, server) as api:
        stream, events = begun(api)
        server.kill()
        api.backend.pause_at = 10**6
        events += stream
        plain = whole(api, input="Hi")
        assert (plain.status, plain.store) == ("completed", False)
        assert refusal(whole, api, **ASKED).status_code == 503
        assert refusal(whole, api, input="Hi", previous_response_id=plain.id).status_code == 503
        with start_redis(server.port):
            path = f"/v1/responses/{events[0].response.id}"
            wait_until(lambda: api.http.get(path).status_code == 200)
            assert list(rest(api, events[:1])) == events[1:]
            assert_whole(events, api)
