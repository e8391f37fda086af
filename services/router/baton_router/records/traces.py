"""Turns a request's record into OpenTelemetry spans. Importing it needs the `otel` extra."""

import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.errors import SetupError
from baton_router.records.record import RequestRecord

GRPC_PORT = 4317
FLUSH_S = 3.0  # the most that a collector may delay the router's exit

# OpenTelemetry's own names for a record's fields. The others begin with `baton.`.
_CONVENTIONS = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "requested_model": "gen_ai.request.model",
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


class Traces:
    """Spans leave in batches, on a thread. While the collector is away the oldest are dropped."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()

    def send(self, record: RequestRecord) -> None:
        """Also gives the record the id of its trace."""
        offset = time.time_ns() - time.monotonic_ns()

        def wall(at: float) -> int:
            return offset + int(at * 1e9)

        request = self._tracer.start_span(
            f"{record.method} {record.route}",
            self._propagator.extract(record.trace_headers),
            SpanKind.SERVER,
            start_time=wall(record.arrived_at),
        )
        if not request.is_recording():
            return
        record.trace_id = f"{request.get_span_context().trace_id:032x}"
        request.set_attributes(_attributes(record))
        if record.status >= 500:
            request.set_status(StatusCode.ERROR, record.error)
        within = set_span_in_context(request)
        phases = record.phases(record.ended_at) if record.admitted_at else {}
        for name, (start, end) in phases.items():
            self._tracer.start_span(name, within, start_time=wall(start)).end(wall(end))
        request.end(wall(record.ended_at))

    def close(self) -> None:
        """Sends what is left, and waits for that."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(FLUSH_S)


def _attributes(record: RequestRecord) -> dict[str, Any]:
    fields: dict[str, Any] = record.fields() | {"request": record.id, "trace_id": None}
    fields |= {f"placement.{name}": v for name, v in (fields.pop("placement") or {}).items()}
    return {
        _CONVENTIONS.get(name, f"baton.{name}"): value
        for name, value in fields.items()
        if value is not None
    }


def _exporter(endpoint: str) -> SpanExporter:
    try:
        url = urlsplit(endpoint)
        port, is_usable = url.port, url.scheme in ("http", "https", "grpc") and url.hostname
    except ValueError:
        is_usable = False
    if not is_usable:
        raise SetupError(
            "--otlp-traces-endpoint must be a URL such as http://HOST:4318 or grpc://HOST:4317"
        )
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL", "grpc" if port == GRPC_PORT else "http/protobuf"
    )
    if url.scheme == "grpc" or protocol == "grpc":
        return GrpcExporter(url.netloc, insecure=url.scheme != "https")
    return HttpExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
