"""Every request leaves one record: in the log, in the metrics and in a trace."""

import asyncio
import logging
import re

import pytest

from baton_router.generation import GenerationError
from baton_router.records.record import PHASES
from tests.router.api.scripted_api import scripted_api
from tests.router.api.test_exposure import add_fleet_routes, connect
from tests.support.servers import wait_until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
KEY = {"authorization": "Bearer SECRET"}


@pytest.fixture(scope="module")
def keyed(folder):
    with scripted_api(folder, add_fleet_routes, api_key=("SECRET",), max_body_bytes=999) as api:
        yield api


@pytest.fixture
def logged(caplog):
    """Gives the fields of the one record that has been logged."""
    caplog.set_level(logging.INFO, "baton_router")

    def fields(**wanted):
        def lines():
            found = (line for line in caplog.records if hasattr(line, "fields"))
            return [line for line in found if wanted.items() <= vars(line).items()]

        (line,) = wait_until(lines)
        assert "SECRET" not in line.message + str(line.fields)
        return line.fields

    return fields


def test_a_reply_has_its_record(keyed, logged):
    headers = KEY | {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "x-request-id": "mine"}
    body = {"model": "org/alias", "prompt": "SECRET", "priority": -2}
    reply = keyed.http.post("/v1/completions?key=SECRET", json=body, headers=headers)
    fields, usage = logged(request="mine"), reply.json()["usage"]
    wanted = {"route": "/v1/completions", "status": 200, "tenant": "default", "priority": -2}
    wanted |= {"model": "m", "requested_model": "org/alias", "trace_id": TRACE, "error": None}
    wanted |= {"prompt_tokens": usage["prompt_tokens"], "cached_tokens": 1}
    wanted |= {"generated_tokens": usage["completion_tokens"]}
    assert {name: fields[name] for name in wanted} == wanted
    assert sum(fields[f"{name}_s"] for name in PHASES) == pytest.approx(fields["total_s"], abs=1e-5)
    assert keyed.metric("e2e_seconds_sum", model="m") == pytest.approx(fields["total_s"], abs=1e-5)
    assert keyed.metric("request_prompt_tokens_sum") == usage["prompt_tokens"]
    assert keyed.metric("request_generated_tokens_sum") == usage["completion_tokens"]
    assert reply.headers["server-timing"].startswith("preparing;dur=")


@pytest.mark.parametrize(
    ("path", "body", "status", "route", "model"),
    [
        ("/v1/completions", {"prompt": "Hi", "truncation_side": "SECRET"}, 400, None, "m"),
        ("/v1/messages", {}, 401, None, None),
        ("/v1/completions", {"prompt": "Hi", "model": "SECRET"}, 404, None, None),
        ("/v1/responses/1/cancel", {}, 404, "/v1/responses/{response_id}/cancel", None),
        ("/v2/SECRET", {}, 404, "other", None),
        ("/admin/workers", {}, 405, None, None),
        ("/tokenize", {"prompt": "SECRET" * 999}, 413, None, None),
    ],
)
def test_so_has_a_refusal(keyed, logged, path, body, status, route, model):
    headers = {"authorization": "Bearer SECRETS"} if status == 401 else KEY
    reply = keyed.http.post(path, json=body, headers=headers)
    fields, route = logged(request=reply.headers["x-request-id"]), route or path
    assert (fields["status"], fields["route"], fields["model"]) == (status, route, model)
    assert fields["error"]
    assert keyed.metric("http_requests_total", route=route, status=str(status)) == 1


def test_probes_are_counted_and_not_logged(keyed, logged, caplog):
    for path in "/health", "/metrics", "/admin/workers", "/v1/models":
        keyed.http.get(path, headers=KEY)
        wait_until(lambda: keyed.metric("http_requests_total", route=path, status="200"))  # noqa: B023
    assert logged()["route"] == "/v1/models"


def test_a_stream_that_fails_has_the_status_of_its_error(api, logged):
    api.backend.fail_at_end = GenerationError(503, "No worker.")
    reply = api.http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    fields = logged(request=reply.headers["x-request-id"])
    assert (reply.status_code, fields["status"], fields["error"]) == (200, 503, "No worker.")


def test_a_client_that_leaves_is_recorded_with_the_time_that_it_waited(api, logged):
    api.backend.before_start = lambda _: asyncio.sleep(600)
    with connect(api, {"prompt": "Hi"}):
        wait_until(lambda: api.backend.waiting)
    fields = logged()
    assert (fields["status"], fields["prompt_tokens"], fields["prefill_s"]) == (499, 0, 0)
    assert fields["queue_s"] > 0


def test_a_stream_ends_with_its_timing_only_if_asked(api):
    def comments(**headers):
        reply = api.http.post("/v1/completions", json={"prompt": "Hi", "stream": True}, **headers)
        assert reply.text.endswith("data: [DONE]\n\n")
        return re.findall(r"^: server-timing (.*)", reply.text, re.MULTILINE)

    assert comments() == []
    (timing,) = comments(headers={"x-baton-timing": "1"})
    assert re.findall(r"(\w+);dur=[\d.]+", timing) == ["preparing", "queue", "prefill", "decode"]
