"""An API with a second model, `b`, which has a backend and a chat template of its own."""

import contextlib
import time

import pytest

from baton.loading.source import resolve
from baton.options import ModelOptions
from baton_router.api.options import ApiOptions
from baton_router.api.served import Served
from baton_router.api.stored import background
from baton_router.generation import GenerationError
from baton_router.stores.redis import RedisStore
from baton_router.text.tokenizer import Tokenizer
from tests.router.api.scripted_api import ScriptedBackend, scripted_api
from tests.support.servers import wait_until

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
ROUTES = {
    "/v1/completions": {"prompt": "b:Hi"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi"},
}


@contextlib.contextmanager
def two_models(folder, **options):
    source = resolve(ModelOptions(model=str(folder)), weights=False)
    own = ApiOptions(served_model_name=("b",), chat_template="b:{{ messages[0].content }}")
    backend = ScriptedBackend(Tokenizer(folder))
    with scripted_api(folder, others=[Served(source, own, backend)], **options) as api:
        api.b = backend
        yield api


@pytest.fixture(scope="module")
def shared(folder):
    with two_models(folder) as api:
        yield api


@pytest.fixture
def api(shared):
    shared.backend.reset()
    shared.b.reset()
    return shared


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_goes_to_the_model_that_it_names_though_the_first_is_full(api, path):
    api.backend.no_room = GenerationError(429, "full", 1)
    assert api.http.post(path, json=ROUTES[path] | {"model": "b"}).json()["model"] == "b"
    assert (api.b.prompt, api.backend.replies) == ("b:Hi", [])
    for first in {}, {"model": None}, {"model": "org/alias"}:
        assert api.http.post(path, json=ROUTES[path] | first).status_code == 429


@pytest.mark.parametrize("padding", [0, 2**21])
def test_only_the_bodys_own_model_field_counts_wherever_it_stands(api, padding):
    body = {"metadata": {"model": "m"}, "user": '"model": "m"' + "u" * padding, **CHAT}
    assert api.http.post("/v1/chat/completions", json=body | {"model": "b"}).json()["model"] == "b"


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"model": 5}', b'{"model": "\xff"}', b'{"a":' + b"[" * 10**5]
)
def test_a_body_whose_model_cannot_be_read_gets_a_400(api, body):
    assert api.http.post("/v1/completions", content=body).status_code == 400


def test_the_router_is_ready_while_any_model_is(api):
    def statuses():
        return [api.http.get(f"/ready?model={name}").status_code for name in ("", "m", "b", "c")]

    api.backend.ready = False
    assert statuses() == [200, 503, 200, 404]
    api.b.ready = False
    assert statuses() == [503, 503, 503, 404]


def test_a_background_response_is_taken_up_by_its_own_model_once_that_has_workers(
    folder, redis_server, monkeypatch, caplog
):
    monkeypatch.setattr(background, "WATCH_S", 0.02)
    caplog.set_level("INFO")

    def router():
        return two_models(folder, store=RedisStore(redis_server.url, 2**24, 600))

    with router() as staying:
        staying.b.ready = False
        with router() as stopping:
            stopping.b.pause_at = 0
            queued = stopping.openai.responses.create(model="b", input="Hi", background=True)
        wait_until(lambda: "taking up response" in caplog.text)
        time.sleep(0.2)
        assert not staying.b.replies
        staying.b.ready = True
        wait_until(lambda: staying.openai.responses.retrieve(queued.id).status == "completed")
        assert (staying.b.prompt, staying.backend.replies) == ("b:Hi", [])
