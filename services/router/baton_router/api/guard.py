"""Decides who may call which route. A route is guarded unless it is listed here as open."""

import hashlib
import hmac
import ipaddress

from starlette.types import ASGIApp, Receive, Scope, Send

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.options import ApiOptions

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})

# A proxy on this machine, or a web page in its browser, calls from loopback on another's behalf.
_RELAYED = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"origin")
_CALLER = "baton.caller"


class Guard:
    def __init__(self, app: ASGIApp, options: ApiOptions) -> None:
        self._app = app
        self._api_keys = [_digest(key.encode()) for key in options.api_key]
        self._admin_keys = [_digest(options.admin_key.encode())] if options.admin_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._objection(scope)):
            await Exchange(scope, receive, send).refuse(error)
        else:
            await self._app(scope, receive, send)

    def _objection(self, scope: Scope) -> ApiError | None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in OPEN_PATHS:
            return None
        if path.startswith("/admin"):
            if self._admin_keys:
                return None if _shows(scope, self._admin_keys) else _unauthorized("admin key")
            if not _is_local(scope):
                problem = "Admin routes answer only this machine: set --admin-key to allow others."
                return ApiError(None, problem, 403)
        scope[_CALLER] = _shows(scope, self._api_keys)
        return _unauthorized("API key") if self._api_keys and not scope[_CALLER] else None


def caller(scope: Scope) -> bytes:
    """The digest of the API key that let a request in. Empty on a server without keys."""
    return bytes(scope[_CALLER])


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them tells nothing of a key's length either."""
    return hashlib.sha256(key).digest()


def _shows(scope: Scope, keys: list[bytes]) -> bytes:
    """The first of the keys that it shows, if any."""
    shown = []
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            shown.append(_digest(value))
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            shown.append(_digest(value[7:].strip()))
    matches = [key for given in shown for key in keys if hmac.compare_digest(given, key)]
    return matches[0] if matches else b""


def _is_local(scope: Scope) -> bool:
    if not scope.get("client") or any(name in _RELAYED for name, _ in scope["headers"]):
        return False
    try:
        address = ipaddress.ip_address(scope["client"][0])
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _unauthorized(key: str) -> ApiError:
    problem = f"The {key} is missing or wrong: send it as `Authorization: Bearer KEY`."
    return ApiError(None, problem, 401, "invalid_api_key", {"www-authenticate": "Bearer"})
