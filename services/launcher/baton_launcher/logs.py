"""Where log lines go, and how they look."""

import json
import logging
import sys
from datetime import UTC, datetime

from baton import request_log
from baton_launcher.options import LogOptions

_PACKAGES = ("baton", "baton_launcher", "baton_loadtest", "baton_planner", "baton_router")
_early: list[str] = []


class _JsonLines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": super().format(record),
        }
        if request := getattr(record, "request", None):
            line["request"] = request
        return json.dumps(line | getattr(record, "fields", {}))


def log_at_start(lines: list[str]) -> None:
    """For what is found in a command line, before its own logging flags are read."""
    _early.extend(lines)


def start_logging(process: str, options: LogOptions) -> None:
    """Libraries log from warnings up, unless the level is debug."""
    level = options.log_level.upper()
    quiet = "WARNING" if level == "INFO" else level
    handler = logging.StreamHandler(sys.stderr)
    if options.log_format == "json":
        handler.setFormatter(_JsonLines(process))
    else:
        layout = f"%(asctime)s {process:<9} %(levelname)-7s %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
        request_log.log.setLevel(quiet)  # in a terminal, the router's own line is enough
    logging.basicConfig(handlers=[handler], level=quiet)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
    while _early:
        logging.getLogger(__name__).info("%s", _early.pop(0))
