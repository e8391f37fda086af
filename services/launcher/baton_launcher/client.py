"""How the commands that talk to a running router reach it, and explain its refusals."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from baton.errors import SetupError

CONNECT_S = 10.0


class RouterClient:
    """Every failure is a SetupError that names the flag to change. Threads may share it."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        # The variables that a server reads its keys from may hold several.
        self._api_key, self._admin_key = ((key or "").split()[:1] for key in (api_key, admin_key))
        self._http = httpx.Client(timeout=httpx.Timeout(timeout, connect=CONNECT_S))

    def close(self) -> None:
        self._http.close()

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON that a GET answers, or with `body` a POST."""
        with self.stream(path, body) as response:
            return json.loads(response.read())

    @contextmanager
    def stream(self, path: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        # Both keys for /admin, because a router with no admin key wants its API key there.
        keys = (self._admin_key if path.startswith("/admin") else []) + self._api_key
        headers = [("Authorization", f"Bearer {key}") for key in keys[:1]]
        headers += [("X-Api-Key", key) for key in keys[1:]]
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, self.url + path, json=body, headers=headers) as response:
                if not response.is_success:
                    response.read()
                    raise SetupError(self._explain(path, response))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError, UnicodeError) as error:
            problem = str(error).partition("\n")[0]
            raise SetupError(f"No answer from {self.url} ({problem}): check --url.") from None

    def _explain(self, path: str, refusal: httpx.Response) -> str:
        admin, status = path.startswith("/admin"), refusal.status_code
        if status == 401 and admin and "API key" not in refusal.text:
            return f"{self.url} wants its admin key: give --admin-key, or set BATON_ADMIN_KEY."
        if status == 401:
            return f"{self.url} wants its API key: give --api-key, or set BATON_API_KEY."
        if status == 403 and admin:
            return (
                f"{self.url} has no admin key, so it answers only its own machine: "
                "run this there, or restart it with --admin-key."
            )
        if status == 404 and path == "/admin/workers":
            return f"{self.url} has no /admin: give a router's own URL, not an ingress's."
        try:
            return str(refusal.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return f"{refusal.url} answered {status}: check --url."
