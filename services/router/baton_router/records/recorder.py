"""Where the record of a request goes once it has ended: the log, the metrics and the trace."""

import logging
from time import monotonic

from baton.errors import SetupError
from baton_router.records.record import RequestRecord
from baton_router.records.usage import Usage

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, usage: Usage, traces_endpoint: str | None) -> None:
        self.usage = usage
        self._traces = None
        if traces_endpoint is not None:
            try:
                from baton_router.records.traces import Traces
            except ImportError:
                raise SetupError(
                    "--otlp-traces-endpoint needs OpenTelemetry: pip install 'baton-serve[otel]'"
                ) from None
            self._traces = Traces(traces_endpoint)

    def end(self, record: RequestRecord, is_poll: bool = False) -> None:
        """Probes and scrapes are counted, but would drown the requests in a log or in traces."""
        record.ended_at = monotonic()
        self.usage.count(record)
        if self._traces and not is_poll:
            self._traces.send(record)
        level = logging.WARNING if record.status >= 500 else logging.INFO
        if log.isEnabledFor(level := logging.DEBUG if is_poll else level):
            extra = {"request": record.id, "fields": record.fields()}
            log.log(level, "request %s %s", record.id, record.sentence(), extra=extra)

    def close(self) -> None:
        if self._traces:
            self._traces.close()
