"""What the fleet's side puts in a request's record, and whom a full queue still admits."""

import asyncio
from time import monotonic

import pytest

from baton.protocol.messages import Adopted, Cached, Claim, Generate, Returned, Started
from baton.protocol.tokens import pack
from baton_router.generation import GenerationError
from baton_router.records.record import PHASES, Placed, RequestRecord
from tests.router.scripted import ScriptedWorker, read, routing, until

pytestmark = pytest.mark.anyio

PAUSE_S = 0.03


def admitted():
    return RequestRecord(admitted_at=monotonic() + 1e-6)


async def test_each_wait_is_in_its_own_phase():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask(record=(record := admitted()))
        job = (await p.expect(Generate)).job
        steps = {
            "queue": lambda: p.say(Started(job.request, 0, 0)),
            "prefill": lambda: p.emit(job, 0, [10]),
            "handoff": lambda: d.say(Adopted(job.request, 0, 4)),
            "decode": lambda: d.emit(job, 1, [11], "length"),
        }
        for phase, end in steps.items():
            await until(lambda: list(record.phases(monotonic()))[-1] == phase)  # noqa: B023
            await asyncio.sleep(PAUSE_S)
            end()
        assert await read(await asked) == [10, 11]
        seconds = record.seconds(monotonic())
        assert tuple(seconds) == PHASES and min(map(seconds.get, steps)) >= PAUSE_S * 0.9
        assert record.placed == Placed("least_load", "p", "d", 0, 0, 0)


async def test_a_failed_handoff_lasts_until_the_next_attempt_decodes():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask(record=(record := admitted()))
        job = await p.begin(10)
        p.say(Returned(job.request, 0, "handoff", "a write failed"))
        await until(lambda: record.resumes == 1)
        await asyncio.sleep(PAUSE_S)
        while not isinstance(again := await d.commands.get(), Generate):
            pass
        d.emit(again.job, 1, [11], "length")
        assert await read(await asked) == [10, 11]
        assert record.seconds(monotonic())["handoff"] >= PAUSE_S * 0.9
        assert not record.awaits_handoff and list(record.workers) == ["p", "d"]


async def test_a_record_names_the_cache_that_drew_it_and_every_worker_that_it_reached():
    prompt = list(range(4000))
    holder = ScriptedWorker("d2", [Cached(1, 0, "", pack(prompt[:3000]))], can_hand_off=False)
    async with routing("d1", holder) as (router, d1, d2):
        await until(lambda: len(router.fleet.cached))
        asked = router.ask(prompt, record=(record := admitted()))
        await d2.begin(10, cached=3000)
        reply = await asked
        d2.die()
        d1.emit(await d1.begin(11), 2, [12], "length")
        assert await read(reply) == [10, 11, 12]
        assert record.placed[:4] == ("cached_prefix", "d2", "d2", 3000)
        assert (list(record.workers), record.resumes) == (["d2", "d1"], 1)
        assert record.cached_tokens == 3000 and "handoff" not in record.phases(monotonic())


async def test_a_tenant_that_fills_the_queue_shuts_out_only_itself():
    heavy, light = Claim("heavy"), Claim("light", 2, 0)
    async with routing("d", max_queued_requests=2) as (router, d):
        asked = [router.ask(claim=claim) for claim in (heavy, heavy, light)]
        assert [(await d.expect(Generate)).job.claim for _ in asked] == [heavy, heavy, light]
        with pytest.raises(GenerationError, match="overloaded"):
            await router.ask(claim=heavy)
        for each in asked:
            each.cancel()
        await asyncio.wait(asked)
