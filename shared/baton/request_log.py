"""Log lines about one request, by which its id can be followed from worker to worker."""

import logging

log = logging.getLogger(__name__)


def note(request: str, event: str, level: int = logging.INFO) -> None:
    """`request` is a Job's: the client's id, a slash, and the router's name for the sequence."""
    log.log(level, "request %s %s", request, event, extra={"request": request.rpartition("/")[0]})
