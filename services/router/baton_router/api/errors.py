"""A refusal, and its shape in OpenAI's and in Anthropic's API."""

import logging
import re
import traceback
from typing import Any

from baton.lanes import LaneFull
from baton_router.generation import GenerationError
from baton_router.stores.store import StoreUnavailable

log = logging.getLogger(__name__)

_FIELD = re.compile(r"[a-z_]{1,32}")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """`param` is the field at fault. The message begins with it, since clients show only that."""

    def __init__(
        self,
        param: str | None,
        problem: str,
        status: int = 400,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers or {}

    def openai(self) -> dict[str, Any]:
        kind = self._type("server_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic(self) -> dict[str, Any]:
        kind = "request_too_large" if self.status == 413 else self._type("api_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def shaped_for(self, path: str) -> dict[str, Any]:
        return self.anthropic() if path.startswith("/v1/messages") else self.openai()

    def summary(self) -> str:
        """For a record. The message of a bad request may quote it, so only its kind is given."""
        if self.status not in (400, 404):
            return str(self)
        field = _FIELD.match(self.param or "")
        return (self.code or self._type("")) + (f" in {field[0]}" if field else "")

    def _type(self, on_server: str) -> str:
        return on_server if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")


def overloaded(problem: str) -> ApiError:
    return ApiError(None, problem, 429, headers={"retry-after": "1"})


def explain(error: Exception, request_id: str) -> ApiError:
    """What to tell the client about any exception."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, LaneFull):
        return overloaded(str(error))
    if isinstance(error, StoreUnavailable):
        problem = "Stored responses are out of reach, because Redis does not answer."
        return ApiError(None, problem, 503, headers={"retry-after": "1"})
    if isinstance(error, GenerationError):
        wait = error.retry_after_s
        headers = {} if wait is None else {"retry-after": str(wait)}
        return ApiError(None, str(error), error.status, headers=headers)
    # An exception's own message may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Request %s failed with %s at\n%s", request_id, type(error).__name__, frames)
    return ApiError(None, f"Baton failed on request {request_id}: see the router's log.", 500)
