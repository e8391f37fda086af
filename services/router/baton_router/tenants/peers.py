"""Makes limits hold over all routers: each posts its tenants' use in Redis, and reads the others'.

Every router decides from its own copy of the numbers, so Redis is not in a request's path.
While Redis is down, each router applies the whole limits to what it serves itself.
"""

import asyncio
import contextlib
import secrets
from time import monotonic

import msgspec
from msgspec import Struct
from redis.asyncio import Redis
from redis.exceptions import RedisError

from baton.fleet.redis import connect, raise_if_cancelled
from baton_router.tenants.directory import Directory

KEY = "baton:usage"  # a hash of Posts, by router
VERSION = 1
PERIOD_S = 0.25
SHORTEST_PERIOD_S = 0.02
LEASE_S = 3.0  # after which a silent router's requests count no more
FORGET_S = 60


class Use(Struct, array_like=True):
    running: int
    spent: int
    used: float


class Post(Struct):
    version: int
    at: float  # by Redis's clock
    tenants: dict[str, Use]


class Peers:
    def __init__(self, directory: Directory, url: str | None) -> None:
        self._directory = directory
        self._url = url
        self._id = secrets.token_hex(8)
        self._seen: dict[str, Post] = {}
        self._due = asyncio.Event()

    def hurry(self) -> None:
        """Exchange numbers now, and not at the end of the period."""
        self._due.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        if not (self._url and self._directory.path):
            return
        async with connect(self._url, text=False) as redis:
            while True:
                self._due.clear()
                posts = {}
                if any(account.is_limited for account in self._directory.accounts.values()):
                    try:
                        posts = await self._exchange(redis)
                    except (RedisError, OSError):  # membership logs the outage
                        self.take({}, monotonic())
                        raise_if_cancelled()
                        await asyncio.sleep(PERIOD_S)
                self.take(posts, monotonic())
                raise_if_cancelled()
                await asyncio.sleep(SHORTEST_PERIOD_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PERIOD_S):
                        await self._due.wait()

    def post(self, at: float, now: float) -> Post:
        accounts = self._directory.accounts.items()
        uses = {
            name: Use(account.running, account.spent, account.used(now))
            for name, account in accounts
            if account.is_limited and (account.running or account.spent or account.used(now))
        }
        return Post(VERSION, at, uses)

    def take(self, posts: dict[str, Post], now: float) -> None:
        """Bring the accounts up to date with the posts of all other live routers."""
        for name, account in self._directory.accounts.items():
            account.running_elsewhere, fullest = 0, 0.0
            for router, post in posts.items():
                if use := post.tenants.get(name):
                    account.running_elsewhere += use.running
                    if router in self._seen:
                        before = self._seen[router].tenants.get(name)
                        # Its bucket bounds the news, in case a limit is newer than the spending.
                        spent = use.spent - before.spent if before else min(use.spent, use.used)
                        account.add_used(spent, now)
                    else:  # when it spent its tokens is unknown, but its bucket has drained since
                        fullest = max(fullest, use.used)
            account.add_used(max(fullest - account.used(now), 0), now)
        self._seen = posts

    async def _exchange(self, redis: Redis) -> dict[str, Post]:
        seconds, microseconds = await redis.time()
        at = seconds + microseconds / 1e6
        async with redis.pipeline(transaction=False) as commands:
            commands.hset(KEY, self._id, msgspec.json.encode(self.post(at, monotonic())).decode())
            commands.expire(KEY, FORGET_S)
            commands.hgetall(KEY)
            *_, stored = await commands.execute()
        posts, gone = {}, []
        for router, data in stored.items():
            with contextlib.suppress(msgspec.DecodeError):  # of a later version
                post = msgspec.json.decode(data, type=Post)
                if at - post.at > LEASE_S:
                    gone.append(router)
                elif post.version == VERSION and router.decode() != self._id:
                    posts[router.decode()] = post
        if gone:
            await redis.hdel(KEY, *gone)
        return posts
