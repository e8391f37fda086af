"""Holds a generating request to its tenant's limits, and tells the client where it stands."""

import asyncio
import math
from time import monotonic
from typing import Self

from baton_router.api.errors import ApiError
from baton_router.records.record import RequestRecord
from baton_router.tenants.account import MINUTE_S, Account, Excess
from baton_router.tenants.peers import SHORTEST_PERIOD_S, Peers

# A request that has just ended on another router is still counted here for a moment.
NEWS_S = 0.1


class Ticket:
    """One request's part of an account. `close` gives back its place, and what it did not use."""

    def __init__(self, account: Account, peers: Peers, paid: int | None = None) -> None:
        """With `paid`, for a request that was admitted before, which no limit refuses."""
        self._account = account
        self._peers = peers
        self._paid = paid
        self._change_running(1)

    @classmethod
    async def take(cls, account: Account, peers: Peers, record: RequestRecord) -> Self:
        """Refuses what it can before any work is spent on the request."""
        _refuse(account.too_many_tokens(1, monotonic()), account, record)
        deadline = monotonic() + NEWS_S
        while account.too_many_requests() and account.running_elsewhere and monotonic() < deadline:
            peers.hurry()
            await asyncio.sleep(SHORTEST_PERIOD_S)
        _refuse(account.too_many_requests(), account, record)
        return cls(account, peers)

    def pay(self, prompt_tokens: int, record: RequestRecord) -> None:
        """Only the first call counts."""
        if self._paid is None:
            account, now = self._account, monotonic()
            _refuse(account.too_many_tokens(prompt_tokens, now), account, record)
            account.spend(prompt_tokens, now)
            self._paid = prompt_tokens

    def spend(self, generated_tokens: int) -> None:
        self._account.spend(generated_tokens, monotonic())

    def close(self, record: RequestRecord) -> None:
        if self._paid and not record.prompt_tokens:
            self._account.spend(-self._paid, monotonic())
        self._change_running(-1)

    def _change_running(self, by: int) -> None:
        self._account.running += by
        if self._account.is_limited:
            self._peers.hurry()


def limit_headers(account: Account) -> dict[str, str]:
    """By OpenAI's names."""
    headers = {}
    if most := account.tenant.max_concurrent_requests:
        left = most - account.running - account.running_elsewhere
        headers["x-ratelimit-limit-requests"] = str(most)
        headers["x-ratelimit-remaining-requests"] = str(max(left, 0))
    if most := account.tenant.tokens_per_minute:
        used = account.used(monotonic())
        headers["x-ratelimit-limit-tokens"] = str(most)
        headers["x-ratelimit-remaining-tokens"] = str(max(int(most - used), 0))
        headers["x-ratelimit-reset-tokens"] = f"{used * MINUTE_S / most:.3f}s"
    return headers


def _refuse(excess: Excess | None, account: Account, record: RequestRecord) -> None:
    if excess is None:
        return
    record.limit, tenant, headers = excess.limit, account.tenant, limit_headers(account)
    if excess.limit == "concurrent_requests":
        limit = f"{tenant.max_concurrent_requests} concurrent requests"
    else:
        limit = f"{tenant.tokens_per_minute} tokens a minute"
    if excess.wait_s is None:
        problem = f"The prompt alone is over the limit of {limit} that `{tenant.name}` has."
        headers |= {"retry-after": f"{MINUTE_S:.0f}", "x-should-retry": "false"}
    else:
        wait_s = math.ceil(excess.wait_s)
        problem = f"`{tenant.name}` is at its limit of {limit}. Try again in {wait_s} s."
        headers["retry-after"] = str(wait_s)
    raise ApiError(None, problem, 429, "rate_limit_exceeded", headers)
