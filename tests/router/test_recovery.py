"""Faults, drains and overload, with scripted workers, so that each race goes a chosen way."""

import asyncio

import pytest

from baton.protocol.messages import (
    Adopted,
    Cancel,
    Drain,
    Generate,
    Migrate,
    PushPrefixes,
    Returned,
    Started,
    Stayed,
)
from baton.protocol.tokens import pack
from baton_router.generation import GenerationError
from baton_router.reply import MAX_UNREAD_TOKENS
from tests.router.scripted import ScriptedWorker, read, routing, until

pytestmark = pytest.mark.anyio


async def finish(worker, expected_tokens):
    """Take the next job, which must resume from these tokens, and end it with 99."""
    command = await worker.expect(Generate)
    assert command.job.tokens == pack([1, 2, 3, *expected_tokens])
    assert command.job.prompt_len == 3
    worker.emit(command.job, len(expected_tokens), [99], "stop")
    return command


@pytest.mark.parametrize("fault", ["crash", "freeze", "stall"])
async def test_a_stream_goes_on_elsewhere_when_its_worker_is_lost(fault):
    async with routing("d1", "d2", worker_timeout=1) as (router, d1, d2):
        asked = router.ask(prompt_logprobs=0)
        job = await d1.begin(10, cached=1)
        d1.emit(job, 1, [11])
        reply = await asked
        if fault == "crash":
            d1.die()
        elif fault == "freeze":
            d1.frozen = True
            d1.loaded.clear()
        else:
            d1.say(stalled=True)
        resumed = (await finish(d2, [10, 11])).job
        assert resumed.attempt > job.attempt and resumed.sampling.prompt_logprobs is None
        assert await read(reply) == [10, 11, 99]
        assert reply.cached_tokens == 1
        assert router.metric("resumes_total", cause="lost_worker") == 1
        d1.loaded.set()


async def test_tokens_of_an_old_attempt_are_dropped():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        old = await p.begin(10)
        p.say(Returned(old.request, old.attempt, "handoff", "the write failed"))
        await d.expect(Cancel)
        command = await d.expect(Generate)
        assert command.decode is None
        d.emit(old, 1, [666])
        assert await d.expect(Cancel) == Cancel(old.request, old.attempt)
        d.emit(command.job, 1, [11], "stop")
        assert await read(await asked) == [10, 11]


async def test_a_pair_whose_handoff_failed_is_avoided():
    async with routing("p", "d") as (router, p, d):
        asked = router.ask(range(8192))
        job = await p.begin(10)
        p.say(Returned(job.request, job.attempt, "handoff", "timed out"))
        await d.expect(Cancel)
        await d.expect(Generate)
        later = router.ask(range(1, 8193))
        d.emit((await d.expect(Generate)).job, 0, [20], "stop")
        assert await read(await later) == [20]
        (await asked).close()


async def test_a_prefill_worker_that_dies_with_the_first_token_leaves_no_gap():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        job = (await p.expect(Generate)).job
        d.say(Adopted(job.request, job.attempt, 4))
        d.emit(job, 1, [11])
        await d.hears_nothing()
        p.die()
        await d.expect(Cancel)
        await finish(d, [])
        assert await read(await asked) == [99]


async def test_a_prefill_worker_that_dies_after_the_handoff_disturbs_nothing():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        job = await p.begin(10)
        reply = await asked
        d.say(Adopted(job.request, job.attempt, 4))
        await until(lambda: not router.requests.queued)
        p.die()
        assert await d.hears_nothing()
        d.emit(job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


async def test_a_request_that_kills_its_workers_is_stopped():
    async with routing("d1", "d2", "d3", max_retries=1) as (router, d1, d2, d3):
        asked = router.ask()
        for worker in (d1, d2):
            job = (await worker.expect(Generate)).job
            worker.say(Started(job.request, job.attempt, 0))
            worker.die()
        with pytest.raises(GenerationError, match="2 workers were lost") as error:
            await asked
        assert error.value.status == 500
        assert await d3.hears_nothing()


async def test_a_stream_waits_for_its_worker_to_be_restarted_even_with_a_smaller_pool():
    async with routing("d1") as (router, d1):
        asked = router.ask()
        await d1.begin(10)
        reply = await asked
        d1.die()
        await until(lambda: not router.ready)
        d2 = await ScriptedWorker("d2", max_model_len=50).listen(d1.port)
        assert (await finish(d2, [10])).job.sampling.max_tokens == 47
        assert await read(reply) == [10, 99]
        d2.die()


async def test_a_stream_never_resumes_on_other_weights():
    other = ScriptedWorker("d2", fingerprint={"revision": "b", "dtype": "bfloat16"})
    other.say(running=50)
    async with routing("d1", other, no_worker_timeout=0.2) as (router, d1, d2):
        asked = router.ask()
        await d1.begin(10)
        reply = await asked
        d1.die()
        assert (await anext(reply)).tokens == [10]
        with pytest.raises(GenerationError, match="weights") as error:
            await read(reply)
        assert error.value.status == 503 and d2.commands.empty()


async def test_without_a_decode_worker_a_request_waits_and_gets_503():
    async with routing("p", no_worker_timeout=0.2) as (router, _):
        asked = router.ask()
        await asyncio.sleep(0)
        assert not asked.done() and not router.ready
        with pytest.raises(GenerationError) as error:
            await asked
        assert error.value.status == 503 and error.value.retry_after_s


async def test_a_full_queue_sheds_new_requests_and_keeps_running_ones():
    async with routing("d1", "d2", max_queued_requests=2) as (router, d1, d2):
        running = router.ask()
        await d1.begin(10)
        reply = await running
        d1.say(running=1)
        d2.say(running=200)
        await until(lambda: router.fleet.workers["d2"].sequences == 200)
        queued = [router.ask([4, tail]) for tail in (1, 2)]
        with pytest.raises(GenerationError) as error:
            await router.ask()
        assert (error.value.status, error.value.retry_after_s) == (429, 1)
        d1.die()
        await finish(d2, [10])
        assert await read(reply) == [10, 99]
        for _ in queued:
            d2.emit((await d2.expect(Generate)).job, 0, [20], "stop")
        assert [await read(await each) for each in queued] == [[20], [20]]
        assert router.metric("requests_total", outcome="shed") == 1


async def test_a_client_that_stops_reading_gives_up_its_worker_and_loses_nothing():
    async with routing("d") as (router, d):
        asked = router.ask(max_tokens=10**6)
        job = await d.begin(0)
        reply = await asked
        for offset in range(1, 2 * MAX_UNREAD_TOKENS):
            d.emit(job, offset, [offset])
        kept = list(range(MAX_UNREAD_TOKENS + 1))
        for _ in range(MAX_UNREAD_TOKENS):
            await d.expect(Cancel)
        reading = asyncio.create_task(read(reply))
        await finish(d, kept)
        assert await reading == [*kept, 99]


async def test_a_stopping_router_ends_overdue_streams_with_an_error():
    async with routing("d", drain_timeout=0.2) as (router, d):
        asked = router.ask()
        await d.begin(10)
        reply = await asked
        router.drain()
        assert not router.ready
        with pytest.raises(GenerationError, match="shutting down"):
            await read(reply)
        await d.expect(Cancel)


async def begin_migration(router, source):
    asked = router.ask()
    job = await source.begin(10)
    reply = await asked
    source.say(draining=True)
    assert (await source.expect(Migrate)).peer.id == "d2"
    assert (await source.expect(PushPrefixes)).peer.id != "d1"
    return job, reply


async def test_a_drained_worker_may_exit_before_its_heir_reports():
    async with routing("d1", "d2") as (router, d1, d2):
        job, reply = await begin_migration(router, d1)
        d1.emit(job, 1, [11])
        d1.die()
        await until(lambda: "d1" not in router.workers)
        d2.say(Adopted(job.request, job.attempt, 5))
        d2.emit(job, 2, [12], "stop")
        assert await read(reply) == [10, 11, 12]
        assert d2.commands.empty()
        assert router.metric("migrations_total", outcome="ok") == 1
        assert router.metric("lost_workers_total") == 0


async def test_a_migration_that_fails_is_tried_again():
    async with routing("d1", "d2") as (router, d1, d2):
        job, reply = await begin_migration(router, d1)
        d1.say(Stayed(job.request, job.attempt, "no room"))
        await d1.expect(Migrate)
        d2.say(Adopted(job.request, job.attempt, 4))
        d2.emit(job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


async def test_a_sequence_whose_heir_dies_finishes_in_place():
    async with routing("d1", "d2", worker_timeout=1) as (router, d1, d2):
        job, reply = await begin_migration(router, d1)
        d2.die()
        await until(lambda: "d2" not in router.workers)
        d1.say(Stayed(job.request, job.attempt, "the peer is gone"))
        assert await d1.hears_nothing(1.2)
        d1.emit(job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_migration_that_nobody_reports_on_is_resumed(victim):
    async with routing("d1", "d2", "d3", worker_timeout=1) as (router, d1, d2, d3):
        _, reply = await begin_migration(router, d1)
        d2.say(running=50)
        (d1, d2)[victim].die()
        await finish(d3, [10])
        assert await read(reply) == [10, 99]


async def test_a_sequence_is_not_sent_to_a_peer_without_room():
    async with routing("d1", "d2") as (router, d1, d2):
        d2.say(running=256)
        await until(lambda: router.fleet.workers["d2"].sequences)
        asked = router.ask()
        await d1.begin(10)
        reply = await asked
        d1.say(draining=True)
        assert await d1.hears_nothing(0.3)
        d2.say(running=255)
        assert {type(await d1.expect(Migrate | PushPrefixes)) for _ in range(2)} == {
            Migrate,
            PushPrefixes,
        }
        reply.close()
        await d2.expect(Cancel)


async def test_a_job_that_a_draining_worker_returns_goes_elsewhere_and_costs_no_retry():
    async with routing("d1", "d2", max_retries=0) as (router, d1, d2):
        asked = router.ask()
        job = (await d1.expect(Generate)).job
        router.drain_worker(router.workers["d1"])
        await d1.expect(Drain)
        d1.say(Returned(job.request, job.attempt, "draining", "draining"), draining=True)
        await finish(d2, [])
        reply = await asked
        assert reply.decode_id == "d2" and await read(reply) == [99]
