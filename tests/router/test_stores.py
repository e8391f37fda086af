"""Both stores keep the promises of `Store`, and the one in Redis a few more."""

import asyncio
import os
import signal

import pytest
from redis import Redis

from baton.fleet import redis as fleet
from baton_router.stores import redis
from baton_router.stores.memory import MemoryStore
from baton_router.stores.store import PAGE_ENTRIES, RECORD_BYTES, StoreUnavailable, Write
from tests.support.servers import start_redis

pytestmark = pytest.mark.anyio

FIELD = b"x" * (10_000 - RECORD_BYTES)  # so that a record takes 10,000 bytes


@pytest.fixture(scope="module")
def server():
    with start_redis() as process, Redis(port=process.port, host="127.0.0.1") as process.client:
        yield process


@pytest.fixture
async def in_redis(server, monkeypatch):
    monkeypatch.setattr(redis, "LEASE_S", 0.2)
    server.client.flushall()
    stores = []

    def open_store(capacity=35_000, lifetime_s=60):
        stores.append(redis.RedisStore(server.url, capacity, lifetime_s))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture(params=["memory", "redis"])
def either(request, anyio_backend):
    if request.param == "redis":
        return request.getfixturevalue("in_redis")
    return lambda capacity=35_000, lifetime_s=60: MemoryStore(capacity, lifetime_s)


async def put(store, key, last=True, value=FIELD):
    return await store.write(Write(key, "first", {"a": value}, last=last))


async def kept(store, keys):
    return "".join([key for key in keys if await store.get(key, "a")])


async def test_the_longest_unused_gives_way_and_a_running_record_never(either):
    store = either()
    await put(store, "r", last=False)
    for key in "ab":
        await put(store, key)
    await store.get("a", "a", renew=True)
    await put(store, "c")
    assert await kept(store, "rabc") == "rac"
    assert [await put(store, key, last=False) for key in "stu"] == ["written", "written", "full"]
    assert await kept(store, "rabcstu") == "rst"
    await store.delete("s")
    assert await put(store, "u") == "written"


async def test_a_full_store_takes_a_last_write_and_stays_within_its_room(either):
    store = either()
    for key in "rst":
        await put(store, key, last=False)
    assert await store.write(Write("r", "first", {}, [FIELD], 0)) == "full"
    assert await store.write(Write("r", "first", {}, [FIELD], 0, last=True)) == "written"
    assert await kept(store, "rst") == "st"


async def test_a_log_has_each_entry_once_however_often_a_write_is_repeated(either):
    store, entries = either(), [b"%d" % number for number in range(PAGE_ENTRIES + 2)]
    for _ in range(2):
        await store.write(Write("r", "first", {"a": b"old"}, entries[:2]))
    for end in 3, 5, len(entries):
        await store.write(Write("r", "first", {}, entries[2:end], 2))
    assert await store.read("r", 0) == ("running", entries[:PAGE_ENTRIES])
    await store.write(Write("r", "first", {"a": b"new"}, [], len(entries), last=True))
    assert await store.read("r", PAGE_ENTRIES) == ("finished", entries[PAGE_ENTRIES:])
    assert await store.get("r", "a", "b") == {"a": b"new"}
    assert not await store.seize("r", "second")


async def test_a_holder_cannot_write_once_its_record_is_seized_or_deleted(either):
    store = either()
    await put(store, "r", last=False)
    assert await store.seize("r", "second")
    assert await store.write(Write("r", "first", {}, [b"late"], 0)) == "fenced"
    await store.delete("r")
    assert await store.write(Write("r", "second", {}, [b"late"], 0)) == "fenced"
    assert (await store.read("r", 0), await store.get("r", "a")) == (("deleted", []), {})


async def test_a_finished_record_expires_and_a_running_one_does_not(either):
    store = either(lifetime_s=0.05)
    await put(store, "a")
    await put(store, "r", last=False)
    await asyncio.sleep(0.1)
    await store.sweep()
    assert await kept(store, "ar") == "r"


async def test_redis_is_left_with_no_trace_of_what_has_gone(in_redis, server):
    store = in_redis(lifetime_s=0.05)
    await store.write(Write("a", "first", {"a": FIELD}, [b"entry"]))
    await store.write(Write("a", "first", {"a": b""}, [b"end"], 1, last=True))
    await asyncio.sleep(0.1)
    await store.sweep()
    assert server.client.keys() == [b"baton:responses:sizes"]
    assert server.client.hgetall("baton:responses:sizes") == {b"total": b"0"}


async def test_a_lapsed_lease_goes_to_one_router_and_a_released_one_counts_no_loss(in_redis):
    store = in_redis()
    await put(store, "r", last=False)
    await put(store, "a")
    assert await store.adopt("second") == {}
    await asyncio.sleep(0.25)
    assert (await store.adopt("second"), await store.adopt("third")) == ({"r": 1}, {})
    assert await store.write(Write("r", "first", {}, [b"late"], 0)) == "fenced"
    await store.release("r", "first")
    assert await store.adopt("third") == {}
    await store.release("r", "second")
    assert await store.adopt("third") == {"r": 1}


async def test_a_record_of_another_format_is_not_adopted(in_redis, monkeypatch):
    old = in_redis()
    monkeypatch.setattr(redis, "FORMAT", redis.FORMAT + 1)
    await put(new := in_redis(), "r", last=False)
    await new.release("r", "first")
    assert (await old.adopt("old"), await new.adopt("new")) == ({}, {"r": 0})


async def test_records_leave_a_small_redis_room_for_membership(in_redis, server):
    store, client = in_redis(capacity=2**30), server.client
    used = client.info("memory")["used_memory"]
    client.config_set("maxmemory", used + 2**22)
    try:
        for number in range(100):
            assert await put(store, str(number), value=os.urandom(100_000)) == "written"
        assert client.info("memory")["used_memory"] < used + 0.75 * 2**22
        assert client.zadd(fleet.KEY, {"worker": 1}) == 1
        assert await store.get("99", "a")
    finally:
        client.config_set("maxmemory", 0)


async def test_only_the_first_call_waits_for_a_silent_redis(in_redis, server, monkeypatch):
    monkeypatch.setattr(fleet, "TIMEOUT_S", 0.2)
    store = in_redis()
    await put(store, "a")
    server.signal(signal.SIGSTOP)
    try:
        with pytest.raises(StoreUnavailable):
            await put(store, "b")
    finally:
        server.signal(signal.SIGCONT)
    with pytest.raises(StoreUnavailable):  # it did not ask, or it would have had an answer
        await store.get("a", "a")
    await store.sweep()
    assert await kept(store, "a") == "a"
