"""Membership in Redis: one sorted set of workers' addresses, scored by when each lapses.

Every time is Redis's own, so no clocks are compared across machines. The set only says where to
dial: a router that is connected to a worker needs no Redis to keep using it.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from baton.errors import SetupError
from baton.protocol.messages import WorkerInfo

log = logging.getLogger(__name__)

KEY = "baton:workers"
PERIOD_S = 1.0
LEASE_S = 10
TIMEOUT_S = 2.0


async def announce(url: str, info: WorkerInfo) -> None:
    """Keep a worker listed until cancelled, through outages and restarts of Redis."""
    member = f"{info.id} {info.address}"
    async with connect(url) as redis:
        outage = _Outage()
        try:
            while True:
                try:
                    now, _ = await redis.time()
                    await redis.zadd(KEY, {member: now + LEASE_S})
                    await redis.zremrangebyscore(KEY, "-inf", now)
                    outage.end()
                except (RedisError, OSError) as error:
                    outage.begin(error)
                await _pause()
        finally:
            with contextlib.suppress(RedisError, OSError):
                await redis.zrem(KEY, member)


async def watch(url: str) -> AsyncGenerator[set[str] | None, None]:
    """Every PERIOD_S, the addresses of the listed workers, or None while Redis does not answer."""
    async with connect(url) as redis:
        outage = _Outage()
        while True:
            addresses = None
            try:
                now, _ = await redis.time()
                members = await redis.zrangebyscore(KEY, now, "+inf")
                addresses = {str(member).rpartition(" ")[2] for member in members}
                outage.end()
            except (RedisError, OSError) as error:
                outage.begin(error)
            yield addresses
            await _pause()


def connect(url: str, text: bool = True) -> Redis:
    """A client, which dials on first use. Raises SetupError for a URL that is not Redis's."""
    try:
        return Redis.from_url(
            url,
            decode_responses=text,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 1),
        )
    except ValueError:
        # Neither the URL nor the error that quotes it is shown: it may hold a password.
        raise SetupError(
            "--redis must be a URL such as redis://HOST:6379 or rediss://..."
        ) from None


def raise_if_cancelled() -> None:
    """redis-py waits with `asyncio.wait_for`, which before Python 3.12 can swallow one."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def _pause() -> None:
    raise_if_cancelled()
    await asyncio.sleep(PERIOD_S)


class _Outage:
    """Logs the start and the end of an outage, and not each failed try."""

    def __init__(self) -> None:
        self._going_on = False

    def begin(self, error: Exception) -> None:
        if not self._going_on:
            log.warning("Redis does not answer, so workers cannot join for now: %s", error)
        self._going_on = True

    def end(self) -> None:
        if self._going_on:
            log.info("Redis answers again")
        self._going_on = False
