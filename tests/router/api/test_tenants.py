"""What --keys-file does to requests."""

import contextlib
import math

import openai
import pytest

from baton.protocol.messages import Claim
from baton_router.generation import GenerationError
from baton_router.stores.redis import RedisStore
from tests.router.api.scripted_api import openai_client, scripted_api
from tests.support.servers import start_redis, wait_until

KEYS = """
version: 1
tenants:
  - {name: a, keys: [a, a2], weight: 2, best_priority: -5}
  - {name: batch, keys: [batch], best_priority: 10}
  - {name: g1, keys: [g1], cache_group: g}
  - {name: g2, keys: [g2], cache_group: g, models: [org/alias]}
  - {name: elsewhere, keys: [elsewhere], models: [other]}
  - {name: single, keys: [single], max_concurrent_requests: 1}
  - {name: metered, keys: [metered], tokens_per_minute: 100}
  - {name: refunded, keys: [refunded], tokens_per_minute: 100}
"""
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/responses": {"input": "Hi"},
}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    return str(path)


@pytest.fixture(scope="module")
def shared_api(folder, keys_file):
    with scripted_api(folder, keys_file=keys_file, api_key=("flagged",)) as api:
        yield api


@pytest.fixture
def api(shared_api):
    shared_api.backend.reset()
    yield shared_api
    wait_until(lambda: not shared_api.metric("tenant_running_requests"))


def post(api, key, route="/v1/completions", **fields):
    return api.http.post(route, json=BODIES.get(route, {}) | fields, headers={"x-api-key": key})


@contextlib.contextmanager
def held_stream(api, key):
    api.backend.pause_at = 1
    body = {"prompt": "Hi", "stream": True}
    with api.http.stream("POST", "/v1/completions", json=body, headers={"x-api-key": key}) as held:
        assert held.status_code == 200
        yield
    api.backend.pause_at = math.inf


@pytest.mark.parametrize("route", BODIES)
def test_a_request_carries_its_tenants_claim_and_cache(api, route):
    def sent(key, **fields):
        assert post(api, key, route, **fields).status_code == 200
        return api.backend.generation

    assert post(api, "unknown", route).status_code == 401
    assert sent("a", priority=-3).claim == Claim("a", 2, -3)
    assert sent("a", priority=-9).claim == Claim("a", 2, -5)
    assert sent("batch").claim == Claim("batch", 1, 10)
    assert sent("flagged", priority=-1).claim == Claim("default", 1, 0)
    salts = {key: sent(key).salt for key in ("a", "a2", "g1", "g2", "batch", "flagged")}
    assert salts["a"] == salts["a2"] and salts["g1"] == salts["g2"] and salts["flagged"] == ""
    assert len({*salts.values(), sent("flagged", cache_salt=salts["a"]).salt}) == 5


def test_a_tenant_sees_and_calls_only_its_models(api):
    def listed(key):
        return [model.id for model in openai_client(api.url, key).models.list()]

    assert (listed("g2"), listed("elsewhere")) == (["m", "org/alias"], [])
    for route in *BODIES, "/tokenize", "/v1/messages/count_tokens":
        assert post(api, "elsewhere", route, messages=HI).status_code == 403
    assert api.http.get("/v1/models/m", headers={"x-api-key": "elsewhere"}).status_code == 403
    assert "`m`" not in post(api, "elsewhere", model="other").text
    assert not api.backend.replies


def test_stored_responses_belong_to_the_tenant(api):
    made = openai_client(api.url, "a").responses.create(model="m", input="Hi")
    assert openai_client(api.url, "a2").responses.retrieve(made.id).id == made.id
    with pytest.raises(openai.NotFoundError):
        openai_client(api.url, "g1").responses.retrieve(made.id)


def test_one_request_too_many_gets_429_until_another_ends(api):
    with held_stream(api, "single"):
        for route in BODIES:
            refused = post(api, "single", route)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert refused.headers["x-ratelimit-remaining-requests"] == "0"
        assert post(api, "single", "/tokenize", prompt="Hi").status_code == 200
        assert post(api, "a", max_tokens=1).status_code == 200
    wait_until(lambda: post(api, "single").status_code == 200)
    assert [post(api, "single", n=n).status_code for n in (0, 2, 1)] == [400, 200, 200]
    assert api.metric("tenant_limited_total", tenant="single", limit="concurrent_requests") >= 4


def test_prompts_and_replies_use_up_the_tokens_of_a_minute(api):
    api.backend.tokens = [1000] * 30
    first = post(api, "metered", prompt=[5] * 50, max_tokens=30)
    assert first.headers["x-ratelimit-limit-tokens"] == "100"
    assert first.headers["x-ratelimit-remaining-tokens"] == "50"
    refused = post(api, "metered", prompt=[5] * 50)
    assert refused.status_code == 429 and 10 < int(refused.headers["retry-after"]) <= 18
    assert post(api, "metered", "/v1/responses", input="a " * 40, background=True).is_error
    assert post(api, "metered", prompt=[5] * 101).headers["x-should-retry"] == "false"
    assert post(api, "metered", prompt=[5] * 20, max_tokens=2).status_code == 200
    kinds = "prompt", "cached", "generated"
    used = [f"tenant_{kind}_tokens_total" for kind in kinds]
    wait_until(lambda: [api.metric(n, tenant="metered", model="m") for n in used] == [70, 2, 32])


def test_a_request_that_never_began_costs_no_tokens(api):
    async def refuse(_):
        raise GenerationError(503, "No worker.")

    api.backend.before_start = refuse
    assert [post(api, "refunded", prompt=[5] * 90).status_code for _ in range(3)] == [503] * 3


def test_a_background_response_counts_until_it_ends_on_whichever_router(
    folder, keys_file, redis_server
):
    def router():
        store = RedisStore(redis_server.url, 2**26, 600)
        return scripted_api(folder, store=store, keys_file=keys_file)

    with router() as first:
        first.backend.pause_at = 0
        assert post(first, "single", "/v1/responses", background=True).status_code == 200
        assert post(first, "single").status_code == 429
        began = wait_until(lambda: first.backend.replies)[0].generations[0]
    with router() as second:
        wait_until(lambda: second.metric("http_requests_total", route="background", status="200"))
        taken_up = second.backend.generation
        assert (taken_up.salt, taken_up.claim) == (began.salt, Claim("single"))
        made = second.metric("tenant_generated_tokens_total", tenant="single")
        assert made == len(second.backend.tokens)
        assert post(second, "single").status_code == 200


def test_limits_hold_over_routers_and_for_each_alone_without_redis(folder, keys_file):
    def status(api, key):
        return post(api, key, prompt=[5] * 60, max_tokens=1).status_code

    def seen(api, name):
        return api.accounts.directory.accounts[name]

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(start_redis())
        one, other = (
            stack.enter_context(scripted_api(folder, keys_file=keys_file, redis=redis.url))
            for _ in range(2)
        )
        assert status(one, "metered") == 200
        with held_stream(one, "single"):
            wait_until(lambda: seen(other, "single").running_elsewhere)
            assert (status(other, "single"), status(other, "metered")) == (429, 429)
            redis.kill()
            wait_until(lambda: status(other, "single") == 200)
            assert (status(one, "single"), status(other, "metered")) == (429, 429)
