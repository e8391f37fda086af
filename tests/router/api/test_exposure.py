"""Keys, and clients that send too much, read too little or leave."""

import asyncio
import json
import socket

import httpx
import pytest

from baton.errors import SetupError
from tests.router.api.scripted_api import anthropic_client, openai_client, scripted_api
from tests.support.servers import wait_until

HI = [{"role": "user", "content": "Hi"}]


def add_fleet_routes(app):
    app.get("/admin/workers")(lambda: [])
    app.get("/metrics")(lambda: "")


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def connect(api, body, missing_bytes=0):
    """A client that has sent its request and reads nothing."""
    data = json.dumps(body).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", httpx.URL(api.url).port))
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(data) + missing_bytes}"
    )
    client.sendall(head.encode() + b"\r\n\r\n" + data)
    return client


def test_the_api_key_guards_every_route_but_the_probes_and_metrics(folder):
    with scripted_api(folder, add_fleet_routes, api_key=("one", "two")) as api:
        paths = api.http.get("/openapi.json", headers=bearer("two")).json()["paths"]
        for headers in {}, bearer("on"), bearer("onetwo"), {"authorization": "one"}:
            unguarded = {
                path
                for path, methods in (paths | {"/openapi.json": ["get"]}).items()
                for method in methods
                if api.http.request(method, path, headers=headers).status_code != 401
            }
            assert unguarded == {"/health", "/ready", "/metrics"}
        assert openai_client(api.url, "one").models.retrieve("m").id == "m"
        assert anthropic_client(api.url, "two").messages.count_tokens(model="m", messages=HI)


def test_admin_routes_take_only_their_own_key(folder):
    with scripted_api(folder, add_fleet_routes, api_key=("user",), admin_key="admin") as api:

        def status(path, key):
            return api.http.get(path, headers=bearer(key)).status_code

        assert [status("/admin/workers", key) for key in ("user", "admin")] == [401, 200]
        assert status("/v1/models", "admin") == 401


def test_without_an_admin_key_only_this_machine_is_an_admin(folder):
    apps = []

    async def status_from(host):
        transport = httpx.ASGITransport(apps[0], client=(host, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://baton") as client:
            return (await client.get("/admin/workers")).status_code

    with scripted_api(folder, lambda app: (add_fleet_routes(app), apps.append(app))) as api:
        assert api.http.get("/admin/workers").status_code == 200
        assert api.http.get("/admin/workers", headers={"x-forwarded-for": "a"}).status_code == 403
        statuses = [asyncio.run(status_from(h)) for h in ("192.0.2.1", "::1", "::ffff:127.0.0.1")]
        assert statuses == [403, 200, 200]


def test_an_empty_key_does_not_leave_the_server_open(folder):
    with pytest.raises(SetupError, match="--api-key"), scripted_api(folder, api_key=("",)):
        pass


def test_only_listed_origins_may_call_from_a_browser(folder):
    def allowed(api, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return api.http.options("/v1/completions", headers=headers).is_success

    with scripted_api(folder, allowed_origins=("http://app.test",), api_key=("key",)) as api:
        assert allowed(api, "http://app.test") and not allowed(api, "http://other.test")


@pytest.fixture(scope="module")
def strict(folder):
    with scripted_api(folder, max_body_bytes=1000, client_timeout=0.4) as api:
        yield api


def test_a_body_over_the_limit_is_refused_before_it_has_arrived(strict):
    with connect(strict, {}, missing_bytes=1000) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    chunked = strict.http.post("/v1/completions", content=(b" " * 100 for _ in range(11)))
    assert chunked.status_code == 413 and "--max-body-bytes" in chunked.text


def test_a_client_that_stops_sending_is_told_so(strict):
    with connect(strict, {}, missing_bytes=1) as client:
        assert client.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_stops_reading_holds_back_its_stream_and_then_loses_it(strict):
    strict.backend.tokens = [1000] * 500_000
    with connect(strict, {"prompt": "Hi", "max_tokens": 500_000, "stream": True}):
        wait_until(lambda: strict.backend.replies and strict.backend.replies[-1].closed)
    assert strict.backend.replies[-1].sent < 100_000


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_sequence(api, stream):
    api.backend.tokens = [1000] * 10**6
    with connect(api, {"prompt": "Hi", "max_tokens": 10**6, "stream": stream}):
        wait_until(lambda: api.backend.replies)
    wait_until(lambda: api.backend.replies[0].closed)
    assert api.backend.replies[0].sent < 10**6


def test_a_client_that_leaves_before_the_first_token_ends_the_wait(api):
    api.backend.before_start = lambda _: asyncio.sleep(600)
    with connect(api, {"prompt": "Hi"}):
        wait_until(lambda: api.backend.waiting == 1)
    wait_until(lambda: api.backend.waiting == 0)
