"""Decides who may call which route. A route is guarded unless it is listed here as open."""

import hmac
import ipaddress

from starlette.types import ASGIApp, Receive, Scope, Send

from baton_router.api.errors import ApiError
from baton_router.api.exchange import ACCOUNT, RECORD, Exchange
from baton_router.api.options import ApiOptions
from baton_router.tenants.directory import Directory
from baton_router.tenants.keys_file import DEFAULT, digest

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
# As they begin.
ADMIN_PATHS = "/admin", "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/reset_prefix_cache"

# A proxy on this machine, or a web page in its browser, calls from loopback on another's behalf.
_RELAYED = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"origin")
_CALLER = "baton.caller"


class Guard:
    def __init__(self, app: ASGIApp, options: ApiOptions, directory: Directory) -> None:
        self._app = app
        self._directory = directory
        self._admin_key = digest(options.admin_key.encode()) if options.admin_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._objection(scope)):
            await Exchange(scope, receive, send).refuse(error)
        else:
            await self._app(scope, receive, send)

    def _objection(self, scope: Scope) -> ApiError | None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in OPEN_PATHS:
            return None
        if path.startswith(ADMIN_PATHS):
            if key := self._admin_key:
                is_admin = any(hmac.compare_digest(shown, key) for shown in _shown(scope))
                return None if is_admin else _unauthorized("admin key")
            if not _is_local(scope):
                problem = "Admin routes answer only this machine: set --admin-key to allow others."
                return ApiError(None, problem, 403)
        directory = self._directory
        if directory.needs_key:
            found = ((key, directory.find(key)) for key in _shown(scope))
            key, account = next((each for each in found if each[1]), (b"", None))
        else:
            key, account = b"", directory.accounts[DEFAULT]
        if account is None:
            return _unauthorized("API key")
        name = scope[RECORD].tenant = account.tenant.name
        scope[ACCOUNT] = account
        scope[_CALLER] = key if name == DEFAULT else digest(f"\0{name}".encode())
        return None


def caller(scope: Scope) -> bytes:
    """Whose stored responses a request may see: its tenant's, or with --api-key its key's own."""
    return bytes(scope[_CALLER])


def _shown(scope: Scope) -> list[bytes]:
    """The keys' digests, which have one length, so comparing them tells nothing of a key's."""
    shown = []
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            shown.append(digest(value))
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            shown.append(digest(value[7:].strip()))
    return shown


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
