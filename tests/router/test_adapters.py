"""Which LoRA adapter a name stands for, and where its requests go, against scripted workers."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.protocol.adapters import (
    Adapter,
    AdapterReport,
    Change,
    KeepAdapters,
    ReadAdapter,
    Reading,
    digest_in,
    merge,
    namespace,
)
from baton.protocol.messages import Generate, Migrate
from baton_router import adapters, admin
from baton_router.dispatch import Dispatcher
from baton_router.generation import GenerationError
from baton_router.models import Models
from baton_router.options import RouterOptions
from tests.router.scripted import read, routing, until

V1, V2 = Adapter("a", "/one", "11"), Adapter("a", "/two", "22")


def report(worker, *held, started=0.0, **fields):
    empty = AdapterReport(started, [], [], [each.digest for each in held], {})
    worker.say(adapters=replace(empty, **fields))


async def joined(worker, *held, **fields):
    report(worker, *held, **fields)
    return await worker.expect(KeepAdapters)


async def answer(worker, result):
    asked = await worker.expect(ReadAdapter)
    report(worker, reading=Reading(asked.id, result))


@given(st.lists(st.tuples(st.sampled_from(["", "1", "11"]), st.text("\x011:", max_size=5))))
def test_no_salt_reaches_the_cache_of_another_adapter_or_salt(pairs):
    assert len({namespace(*pair) for pair in pairs}) == len(set(pairs))
    assert [digest_in(namespace(*pair)) for pair in pairs] == [digest for digest, _ in pairs]
    assert namespace("", "as before") == "as before"


@given(st.permutations([Change("a", n, each, "") for n in (1, 2) for each in (V1, V2, None)]))
def test_everyone_ends_with_the_same_change_in_whatever_order_they_come(changes):
    merge(known := {}, changes)
    assert known == {"a": Change("a", 2, V2, "")}


@pytest.mark.anyio
async def test_a_request_waits_for_a_worker_that_holds_its_adapter_and_goes_to_no_other():
    async with routing("p", "d1", "d2", local_prefill_tokens=0) as (router, _, _, d2):
        assert (await joined(d2, changes=[Change("a", 1, V1, "")])).wanted == [V1]
        asked = router.ask(adapter=V1, salt="s")
        assert await d2.hears_nothing()
        report(d2, V1)
        job = (await d2.expect(Generate)).job
        assert (job.adapter, job.salt) == ("11", namespace("11", "s"))
        d2.emit(job, 0, [9], "stop")
        assert await read(await asked) == [9]


@pytest.mark.anyio
async def test_an_adapter_that_no_worker_can_load_is_named_with_the_reason():
    async with routing("d", no_worker_timeout=0) as (router, d):
        await joined(d, changes=[Change("a", 1, V1, "")], failures={"11": "It is gone."})
        with pytest.raises(GenerationError, match=r"do not hold the adapter a: [^.]*\.$"):
            await router.ask(adapter=V1)
        assert router.adapters.on(router.workers["d"]) == {"a": "It is gone."}


@pytest.mark.anyio
async def test_the_metrics_follow_an_adapter_from_its_load_to_its_last_stream():
    def shown(name, *states):
        return [router.metric(name, adapter="a", state=state) for state in states]

    def sequences():
        return shown("lora_requests_info", "waiting", "running")

    async with routing("d1", "d2", "d3") as (router, d1, d2, d3):
        await joined(d1, V1, changes=[Change("a", 1, V1, "")])
        await joined(d2, failures={"11": "It is gone."}), await joined(d3)
        assert shown("fleet_lora_workers", "loaded", "loading", "failed") == [1, 1, 1]
        assert router.metric("lora_requests_total", adapter="a") == 0

        asked = router.ask(adapter=V1)
        await until(lambda: sequences() == [1, 0])
        job = await d1.begin(10)
        reply = await asked
        report(d1, V1, changes=[Change("a", 2, None, "")])
        await until(lambda: not router.named_adapters)
        assert (sequences(), router.metric("lora_requests_total", adapter="a")) == ([0, 1], 1)

        d1.emit(job, 1, [11], "stop")
        await read(reply)
        assert sequences() == [None, None]


@pytest.mark.anyio
async def test_a_replaced_version_stays_for_its_streams_even_as_they_move(monkeypatch):
    monkeypatch.setattr(adapters, "LINGER_S", 0.02)
    async with routing("d1", "d2", "d3") as (router, d1, _, d3):
        await joined(d1, V1, changes=[Change("a", 1, V1, "")])
        asked = router.ask(adapter=router.named_adapters["a"])
        job = await d1.begin(10)
        reply = await asked
        assert (await joined(d1, V1, V2, changes=[Change("a", 2, V2, "")])).wanted == [V2, V1]
        assert await d1.hears_nothing()

        assert (await joined(d3, V1, V2)).wanted == [V2, V1]
        d1.say(draining=True)
        assert (await d1.expect(Migrate)).peer.id == "d3"
        d1.emit(job, 1, [11], "stop")
        assert await read(reply) == [10, 11]
        assert (await d3.expect(KeepAdapters)).wanted == [V2]


@pytest.mark.anyio
async def test_the_newest_workers_flags_outrank_older_flags_and_changes_to_those():
    async with routing("d1", "d2") as (router, d1, d2):
        await joined(d1, V1, flagged=[V1], started=1)
        assert router.named_adapters == {"a": V1}
        await joined(d1, V1, flagged=[V1], started=1, changes=[Change("a", 1, None, "11")])
        assert router.named_adapters == {}
        await joined(d2, V2, flagged=[V2], started=2)
        assert router.named_adapters == {"a": V2}

        for worker in d1, d2:  # with no worker left, requests wait as those of the base model do
            worker.die()
            await until(lambda: worker.info.id not in router.workers)  # noqa: B023
        assert router.named_adapters == {"a": V2}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("other", "named"),
    [("No such folder.", r"No such folder. \(On worker d2"), (V2, "find different adapters")],
)
async def test_a_load_changes_nothing_unless_all_workers_read_the_same(other, named):
    async with routing("d1", "d2") as (router, d1, d2):
        await joined(d1), await joined(d2)
        loading = asyncio.create_task(router.adapters.load("a", "/one", False))
        await answer(d1, V1), await answer(d2, other)
        with pytest.raises(GenerationError, match=named):
            await loading
        assert router.named_adapters == {} and await d1.hears_nothing(0.03)


@pytest.mark.anyio
async def test_a_load_passes_over_old_and_lost_workers_and_ends_once_the_rest_know():
    async with routing("d1", "d2", "d3") as (router, d1, d2, old):
        with pytest.raises(GenerationError, match="--enable-lora"):
            await router.adapters.load("a", "/one", False)
        await joined(d1), await joined(d2)
        loading = asyncio.create_task(router.adapters.load("a", "/one", False))
        await answer(d1, V1), await d2.expect(ReadAdapter)
        d2.die()
        keep = await d1.expect(KeepAdapters)
        assert await old.hears_nothing(0.05) and not loading.done()
        report(d1, V1, changes=keep.changes)
        await loading
        assert router.named_adapters == {"a": V1}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("route", "fields", "status", "named"),
    [
        ("load", {"lora_name": "new"}, 400, "model: name one of m, n"),
        ("load", {"lora_name": "new", "model": "o"}, 404, "model: name one of m, n"),
        ("load", {"lora_name": "n", "model": "m"}, 400, "is a model's name"),
        ("load", {"lora_name": "a", "model": "m"}, 400, "is an adapter of n"),
        ("load", {"lora_name": "a"}, 400, "load_inplace"),
        ("load", {"lora_name": "x\n", "model": "m"}, 400, "lora_name"),
        ("load", {"lora_name": "x", "lora_path": ""}, 400, "lora_path"),
        ("unload", {"lora_name": "x"}, 404, "no adapter `x`"),
        ("unload", {"lora_name": "a", "lora_int_id": 1}, 200, "'a' removed successfully"),
    ],
)
async def test_the_routes_find_the_model_and_keep_names_apart(route, fields, status, named):
    models = Models([Dispatcher(RouterOptions(), name) for name in "mn"])
    models.dispatchers[1].adapters.named = {"a": V1}
    (app := FastAPI()).include_router(admin.routes(models))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
        response = await http.post(f"/v1/{route}_lora_adapter", json={"lora_path": "/p"} | fields)
    assert (response.status_code, named in response.text) == (status, True), response.text
