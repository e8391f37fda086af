"""Spans, as a collector on loopback receives them."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from baton.errors import SetupError
from tests.router.api.scripted_api import scripted_api

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@contextlib.contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0).wait()


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


@pytest.mark.parametrize("collector", [http_collector, grpc_collector])
def test_a_request_and_its_phases_are_spans_under_the_callers(folder, collector, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exports = []
    with (
        collector(exports) as url,
        scripted_api(folder, otlp_traces_endpoint=url, api_key=("SECRET",)) as api,
    ):
        for sampled in "01", "00":
            headers = {"x-api-key": "SECRET", "traceparent": f"00-{TRACE}-{PARENT}-{sampled}"}
            reply = api.http.post("/v1/completions", json={"prompt": "SECRET"}, headers=headers)
        api.http.get("/health")
        api.http.get("/v1/models", headers={"traceparent": "nonsense"})

    assert "SECRET" not in str(exports)
    scopes = [scope for e in exports for each in e.resource_spans for scope in each.scope_spans]
    *phases, request, refused = [span for scope in scopes for span in scope.spans]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert request.name == "POST /v1/completions"
    tokens = reply.json()["usage"]["prompt_tokens"]
    wanted = {"gen_ai.usage.input_tokens": tokens, "baton.tenant": "default"}
    assert wanted.items() <= attributes(request).items()
    assert [span.name for span in phases] == ["preparing", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in phases} == {request.span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(phases))
    assert phases[-1].end_time_unix_nano == request.end_time_unix_nano
    assert attributes(refused)["http.response.status_code"] == 401 and not refused.parent_span_id


def test_a_bad_url_or_a_missing_extra_stops_the_start(folder, monkeypatch):
    def start(url):
        with scripted_api(folder, otlp_traces_endpoint=url):
            pass

    with pytest.raises(SetupError, match="must be a URL"):
        start("127.0.0.1")
    monkeypatch.setitem(sys.modules, "baton_router.records.traces", None)
    with pytest.raises(SetupError, match=r"baton-serve\[otel\]"):
        start("127.0.0.1")
