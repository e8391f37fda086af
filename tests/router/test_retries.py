"""Which lost workers count against a request."""

import asyncio

import pytest

from baton.protocol.messages import Cancel, Generate, Sampling, Started
from baton.protocol.tokens import pack
from baton_router.generation import Delta, Generation, GenerationError, Progress
from tests.router.scripted import read, routing, until

pytestmark = pytest.mark.anyio


async def test_a_stream_outlives_any_number_of_workers_lost_at_once():
    names = [f"d{number}" for number in range(1, 7)]
    async with routing(*names, max_retries=1) as (router, first, *dead, last):
        asked = router.ask()
        await first.begin(10)
        reply = await asked
        for worker in dead:
            worker.frozen = True
        await asyncio.sleep(0.05)
        # The router notices them one by one, in the worst order.
        for worker in (first, *dead):
            await until(lambda: router.workers[worker.info.id].sequences)  # noqa: B023
            worker.die()
        last.emit((await last.expect(Generate)).job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


async def test_a_decode_worker_that_is_lost_before_the_handoff_costs_no_retry():
    async with routing("p", "d1", "d2", max_retries=0, local_prefill_tokens=0) as (router, p, *ds):
        asked = router.ask()
        await p.begin(10)
        reply = await asked
        ds[0].die()
        await p.expect(Cancel)
        command = await p.expect(Generate)
        assert command.decode.id == "d2"
        p.emit(command.job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


@pytest.mark.parametrize(("begins", "victims"), [(True, 3), (False, 4)])
async def test_a_request_that_crashes_each_worker_is_stopped_whether_or_not_they_begin_it(
    begins, victims
):
    async with routing("d1", "d2", "d3", "d4", "d5") as (router, *workers):
        asked = router.ask()
        for worker in workers[:victims]:
            job = (await worker.expect(Generate)).job
            if begins:
                worker.say(Started(job.request, job.attempt, 0))
            worker.die()
        with pytest.raises(GenerationError, match="3 workers were lost") as error:
            await asyncio.wait_for(asked, 5)
        assert error.value.status == 500
        assert await workers[victims].hears_nothing()


async def test_a_client_that_leaves_while_its_job_is_held_back_starts_nothing():
    async with routing("d1", "d2") as (router, d1, d2):
        asked = router.ask()
        await d1.expect(Generate)
        d2.frozen = True
        await asyncio.sleep(0.05)
        d1.die()
        await until(lambda: router.workers["d2"].sequences)
        asked.cancel()
        await d2.expect(Cancel)
        d2.frozen = False
        assert await d2.hears_nothing(0.3)


def inherited(fingerprint):
    deltas = [Delta(0, [10], None, None), Delta(0, [11, 12], None, None)]
    progress = Progress(deltas, fingerprint, cached_tokens=2)
    return Generation("request", pack([1, 2, 3]), Sampling(max_tokens=9), progress=progress)


async def test_a_reply_from_another_router_is_never_shed_and_goes_on_from_its_tokens():
    async with routing("d", max_queued_requests=1) as (router, worker):
        waiting = router.ask()
        await worker.expect(Generate)
        reply = await router.start(inherited(router.workers["d"].view.fingerprint))
        job = (await worker.expect(Generate)).job
        waiting.cancel()
        assert (job.tokens, job.prompt_len) == (pack([1, 2, 3, 10, 11, 12]), 3)
        worker.emit(job, 3, [13], "stop")
        assert (await read(reply), reply.cached_tokens) == ([10, 11, 12, 13], 2)
        assert router.metric("resumes_total", cause="lost_router") == 1


async def test_a_reply_from_another_router_never_goes_on_with_other_weights():
    async with routing("d", no_worker_timeout=0.05) as (router, _):
        reply = await router.start(inherited(frozenset({("revision", "gone")})))
        with pytest.raises(GenerationError, match="weights that this reply began on"):
            await read(reply)
