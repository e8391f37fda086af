import asyncio
from contextlib import aclosing

import pytest

from baton.errors import SetupError
from baton.fleet import redis
from tests.router.scripted import PATIENCE_S, info
from tests.support.servers import start_redis

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(redis, "PERIOD_S", 0.02)


async def sees(listings, expected):
    async with asyncio.timeout(PATIENCE_S):
        while await anext(listings) != expected:
            pass


async def test_a_worker_is_listed_until_it_stops_and_through_a_restart_of_redis(redis_server):
    announcing = asyncio.create_task(redis.announce(redis_server.url, info("d", address="[::1]:7")))
    async with aclosing(redis.watch(redis_server.url)) as listings:
        await sees(listings, {"[::1]:7"})
        redis_server.kill()
        await sees(listings, None)
        with start_redis(redis_server.port):
            await sees(listings, {"[::1]:7"})
            announcing.cancel()
            await asyncio.wait([announcing])
            assert await anext(listings) == set()


async def test_a_worker_that_stops_announcing_lapses(redis_server, monkeypatch):
    monkeypatch.setattr(redis, "LEASE_S", 1)
    announcing = asyncio.create_task(redis.announce(redis_server.url, info("d")))
    monkeypatch.setattr(redis, "PERIOD_S", 60)
    async with redis.connect(redis_server.url) as client:
        while not await client.zcard(redis.KEY):
            await asyncio.sleep(0.01)
    await asyncio.sleep(2.1)
    async with aclosing(redis.watch(redis_server.url)) as listings:
        assert await anext(listings) == set()
    announcing.cancel()
    await asyncio.wait([announcing])


def test_a_bad_url_is_refused_without_showing_its_password():
    with pytest.raises(SetupError, match="--redis") as error:
        redis.connect("http://:hunter2@localhost")
    assert "hunter2" not in str(error.value)
