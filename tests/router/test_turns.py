"""A request with many choices is one request, and its choices take turns with other requests."""

import asyncio

import pytest

from baton.protocol.messages import (
    Cancel,
    Claim,
    Failed,
    Generate,
    Logprobs,
    PromptScored,
    Sampling,
    Started,
)
from baton.protocol.tokens import pack, unpack
from baton_router.generation import Generation, GenerationError
from baton_router.reply import MAX_DELTA_TOKENS
from tests.router.scripted import read, routing, until

pytestmark = pytest.mark.anyio


def ask_each(router, prompts, n=1, **sampling):
    sampling = Sampling(max_tokens=100, **sampling)
    generations = [Generation("request", pack(prompt), sampling, n) for prompt in prompts]
    return asyncio.ensure_future(router.start(*generations))


async def test_more_prompts_than_the_queue_holds_are_served_and_leave_room_in_it():
    async with routing("d", max_queued_requests=16) as (router, d):
        many = ask_each(router, [[number] for number in range(17)])
        jobs = [(await d.expect(Generate)).job for _ in range(4)]
        light = router.ask([99])
        d.emit(await d.begin(1), 1, [2], "stop")
        assert await read(await light) == [1, 2]
        for number in range(17):
            job = jobs[number] if number < 4 else (await d.expect(Generate)).job
            d.emit(job, 0, [100 + unpack(job.tokens)[0]], "length")
        deltas = [(delta.choice, delta.tokens) async for delta in await many]
        assert deltas == [(number, [100 + number]) for number in range(17)]


async def test_only_some_choices_run_at_once_and_those_that_wait_cost_nothing_to_drop():
    async with routing("d", max_running_choices=3) as (router, d):
        asked = router.ask(n=1024)
        jobs = [await d.begin(10) for _ in range(3)]
        reply = await asked
        assert await d.hears_nothing()
        d.emit(jobs[1], 1, [11], "stop")
        jobs[1] = await d.begin(10)
        assert jobs[1].sampling.choice == 3
        assert len({job.group for job in jobs} - {""}) == 1
        reply.close()
        cancelled = {(await d.expect(Cancel)).request for _ in range(3)}
        assert cancelled == {job.request for job in jobs}


async def test_no_choice_of_a_later_prompt_is_read_before_that_prompt_is_scored():
    async with routing("d") as (router, d):
        asked = ask_each(router, [[1, 2], [3, 4]], n=2, prompt_logprobs=0)
        jobs = [(await d.expect(Generate)).job for _ in range(4)]
        d.say(*(Started(job.request, 0, 1) for job in jobs))
        for job in jobs[0], jobs[3], jobs[1]:
            d.emit(job, 0, [7], "length")
        reply = await asked
        assert [(await anext(reply)).choice for _ in range(2)] == [0, 1]
        scores = [Logprobs(-1.0, [], [])]
        d.say(PromptScored(jobs[2].request, 0, scores))
        d.emit(jobs[2], 0, [7], "length")
        assert [delta.choice async for delta in reply] == [3, 2]
        assert (reply.prompt_logprobs[1], reply.cached_tokens) == (scores, 2)


async def test_a_reader_that_lags_gets_deltas_of_a_bounded_length():
    async with routing("d") as (router, d):
        asked = router.ask(max_tokens=1000)
        job = await d.begin(10)
        for offset in range(1, 600):
            d.emit(job, offset, [10], "length" if offset == 599 else None)
        reply = await asked
        await until(lambda: not router.requests.live)
        assert max([len(delta.tokens) async for delta in reply]) == MAX_DELTA_TOKENS


async def test_requests_that_are_being_prepared_count_as_waiting():
    async with routing("d", max_queued_requests=4) as (router, _):
        router.check_room(3, Claim())
        with pytest.raises(GenerationError) as error:
            router.check_room(4, Claim())
        assert (error.value.status, error.value.retry_after_s) == (429, 1)


async def test_a_worker_with_no_room_to_prepare_a_job_gives_a_429():
    async with routing("d") as (router, d):
        asked = router.ask()
        job = (await d.expect(Generate)).job
        d.say(Failed(job.request, job.attempt, "overloaded", overloaded=True))
        with pytest.raises(GenerationError) as error:
            await asked
        assert (error.value.status, error.value.retry_after_s) == (429, 1)
