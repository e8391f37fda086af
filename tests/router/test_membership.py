import asyncio

import pytest

from baton.errors import SetupError
from baton.fleet import redis
from baton.protocol.messages import Cached
from baton.protocol.tokens import pack
from baton_router.dispatch import Dispatcher
from baton_router.membership import Membership
from baton_router.models import Models
from baton_router.options import RouterOptions
from tests.router.scripted import ScriptedWorker, read, routing, until
from tests.support.servers import start_redis


@pytest.mark.anyio
async def test_workers_join_through_redis_and_outlast_it(redis_server, monkeypatch):
    monkeypatch.setattr(redis, "PERIOD_S", 0.02)
    async with routing(redis=redis_server.url) as (router,):
        worker = await ScriptedWorker("d", [Cached(1, 0, "", pack([1, 2]))]).listen()
        announcing = asyncio.create_task(redis.announce(redis_server.url, worker.info))
        await until(lambda: router.ready)
        assert router.fleet.cached.match("", pack([1, 2])).checkpoints == {"d": 2}
        asked = router.ask()
        job = await worker.begin(10)

        redis_server.kill()
        await until(lambda: router.metric("redis_up") == 0)
        announcing.cancel()
        await asyncio.wait([announcing])
        with start_redis(redis_server.port):
            await until(lambda: router.metric("redis_up") == 1)
            worker.emit(job, 1, [11], "stop")
            assert await read(await asked) == [10, 11]
            assert worker.hellos == 1

            worker.die()
            await until(lambda: not router.ready)
            assert router.fleet.cached.size() == (0, 0)
            await asyncio.sleep(0.3)
            unlisted = await ScriptedWorker("d2").listen(worker.port)
            await asyncio.sleep(1.1)
            assert unlisted.hellos == 0
            unlisted.die()


@pytest.mark.parametrize("workers", [(), ("localhost",), ("localhost:http",), (":80",)])
def test_a_router_with_no_way_to_its_workers_says_so(workers):
    options = RouterOptions(workers=workers)
    with pytest.raises(SetupError, match="--workers"):
        Membership(Models([Dispatcher(options)]))
