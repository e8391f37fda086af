"""What a tenant is using, against its limits. Plain values only: no sockets and no clock."""

from dataclasses import dataclass
from typing import Literal

from baton.protocol.messages import Claim
from baton_router.tenants.keys_file import Tenant

MINUTE_S = 60.0

LimitName = Literal["concurrent_requests", "tokens_per_minute"]


@dataclass(frozen=True, slots=True)
class Excess:
    limit: LimitName
    wait_s: float | None  # until the request would pass. None if it never would


class Account:
    """Tokens are a leaky bucket: use fills it, and it drains by the limit each minute.

    A reply's length is not known beforehand and a stream is never cut, so the bucket may overflow.
    The tenant then waits that much longer.
    """

    def __init__(self, tenant: Tenant, is_everyone: bool = False) -> None:
        """`is_everyone` on a server without a keys file."""
        self._is_everyone = is_everyone
        self.tenant = tenant  # replaced when the keys file changes
        self.running = 0  # requests on this router
        self.running_elsewhere = 0
        self.spent = 0  # tokens through this router, since its start
        self._used = 0.0
        self._used_at = 0.0

    @property
    def is_limited(self) -> bool:
        return bool(self.tenant.max_concurrent_requests or self.tenant.tokens_per_minute)

    def claim(self, priority: int) -> Claim:
        """A priority that is better than the tenant's best counts as that."""
        if self._is_everyone:
            return Claim(priority=priority)
        return Claim(self.tenant.name, self.tenant.weight, max(priority, self.tenant.best_priority))

    def used(self, now: float) -> float:
        """The tokens in the bucket."""
        limit = self.tenant.tokens_per_minute
        drained = (now - self._used_at) * limit / MINUTE_S if limit else self._used
        self._used, self._used_at = max(self._used - drained, 0.0), now
        return self._used

    def spend(self, tokens: int, now: float) -> None:
        """A negative number gives tokens back."""
        self.spent += tokens
        self.add_used(tokens, now)

    def add_used(self, tokens: float, now: float) -> None:
        if self.tenant.tokens_per_minute:
            self._used = max(self.used(now) + tokens, 0.0)

    def too_many_requests(self) -> Excess | None:
        """What keeps one more request from running."""
        most = self.tenant.max_concurrent_requests
        if most and self.running + self.running_elsewhere >= most:
            return Excess("concurrent_requests", 1.0)
        return None

    def too_many_tokens(self, tokens: int, now: float) -> Excess | None:
        """What keeps a prompt of this length from running."""
        limit = self.tenant.tokens_per_minute
        if not limit or (over := self.used(now) + tokens - limit) <= 0:
            return None
        return Excess("tokens_per_minute", over * MINUTE_S / limit if tokens <= limit else None)
