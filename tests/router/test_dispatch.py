"""Requests on a healthy fleet of scripted workers."""

import asyncio
import logging

import pytest

from baton.protocol.messages import (
    Adopted,
    Cached,
    Cancel,
    Failed,
    Generate,
    Logprobs,
    Output,
    PromptScored,
    Push,
    Pushed,
    Started,
)
from baton.protocol.tokens import pack
from baton_router import pushes, requests
from baton_router.generation import GenerationError
from tests.router.scripted import ScriptedWorker, read, routing, until

pytestmark = pytest.mark.anyio

SYSTEM = list(range(1000, 5000))


async def test_a_lone_decode_worker_serves_the_whole_request():
    async with routing("d") as (router, d):
        asked = router.ask(salt="tenant", hints=(2,), seed=7)
        job = await d.begin(10, cached=2)
        assert (job.tokens, job.salt, job.hints) == (pack([1, 2, 3]), "tenant", (2,))
        assert job.sampling.seed == 7
        reply = await asked
        assert (reply.decode_id, reply.prefill_id, reply.cached_tokens) == ("d", None, 2)
        d.emit(job, 1, [11, 12], "length")
        assert await read(reply) == [10, 11, 12]
        assert await d.hears_nothing()
        assert router.metric("requests_total", outcome="completed") == 1
        assert router.metric("generated_tokens_total") == 3
        assert router.metric("cached_tokens_total") == 2
        assert router.metric("ttft_seconds_count") == router.metric("token_gap_seconds_count") == 1
        assert router.metric("fleet_seats", role="decode") == 256


async def test_tokens_that_overtake_the_first_one_wait_for_it():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        command = await p.expect(Generate)
        job = command.job
        assert (command.decode.id, command.decode.address) == ("d", d.info.address)
        d.say(Adopted(job.request, job.attempt, 4))
        d.emit(job, 1, [11])
        d.emit(job, 2, [12], "stop")
        assert await d.hears_nothing() and not asked.done()
        p.say(Started(job.request, job.attempt, 0))
        p.emit(job, 0, [10])
        reply = await asked
        assert (reply.prefill_id, reply.decode_id) == ("p", "d")
        assert await read(reply) == [10, 11, 12]
        assert router.metric("handoffs_total", outcome="ok") == 1


async def test_a_first_token_that_ends_the_reply_needs_no_adoption():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, _):
        asked = router.ask()
        p.emit((await p.expect(Generate)).job, 0, [10], "stop")
        assert await read(await asked) == [10]


async def test_a_token_that_comes_twice_is_delivered_once():
    async with routing("d") as (router, d):
        asked = router.ask()
        job = await d.begin(10)
        d.emit(job, 0, [10, 11])
        d.emit(job, 2, [12], "length")
        assert await read(await asked) == [10, 11, 12]


async def test_a_client_that_leaves_during_prefill_is_cancelled_at_both_workers():
    async with routing("p", "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        job = (await p.expect(Generate)).job
        asked.cancel()
        assert await p.expect(Cancel) == await d.expect(Cancel) == Cancel(job.request, job.attempt)
        assert router.metric("requests_total", outcome="cancelled") == 1


async def test_what_a_worker_runs_for_nobody_is_cancelled():
    async with routing("d") as (_, d):
        d.say(Adopted("left", 1, 5), Output("unknown", 3, 5, [1]))
        assert await d.expect(Cancel) == Cancel("left", 1)
        assert await d.expect(Cancel) == Cancel("unknown", 3)


async def test_choices_go_to_one_worker_and_stop_one_by_one():
    async with routing("d1", "d2") as (router, d1, _):
        asked = router.ask(n=3, prompt_logprobs=1)
        jobs = [(await d1.expect(Generate)).job for _ in range(3)]
        assert [job.sampling.choice for job in jobs] == [0, 1, 2]
        assert [job.sampling.prompt_logprobs for job in jobs] == [1, None, None]
        assert {job.hints for job in jobs} == {(2,)}
        scores = [Logprobs(-1.0, [2], [-1.0])] * 2
        d1.emit(jobs[1], 0, [21])
        d1.say(PromptScored(jobs[0].request, 0, scores))
        d1.emit(jobs[0], 0, [20], "stop")
        reply = await asked
        assert reply.prompt_logprobs == {0: scores}
        reply.stop(1)
        assert (await d1.expect(Cancel)).request == jobs[1].request
        d1.emit(jobs[2], 0, [22], "length")
        deltas = [(delta.choice, delta.tokens, delta.finish) async for delta in reply]
        assert deltas == [(0, [20], "stop"), (2, [22], "length")]


@pytest.mark.parametrize(("bad_request", "status"), [(True, 400), (False, 500)])
async def test_a_failed_choice_fails_the_request_and_cancels_the_others(bad_request, status):
    async with routing("d") as (router, d):
        asked = router.ask(n=2)
        first, second = [(await d.expect(Generate)).job for _ in range(2)]
        d.say(Failed(first.request, first.attempt, "no such rule", bad_request))
        with pytest.raises(GenerationError, match="no such rule") as error:
            await asked
        assert error.value.status == status
        assert second.request in [(await d.expect(Cancel)).request for _ in range(2)]


async def test_the_router_waits_for_a_worker_that_is_loading():
    loading = ScriptedWorker("d", max_model_len=500)
    loading.loaded.clear()
    async with routing(loading, wait=False) as (router, d):
        asked = router.ask()
        await until(lambda: d.hellos)
        assert not router.ready and router.max_model_len is None
        d.loaded.set()
        d.emit((await d.expect(Generate)).job, 0, [10], "stop")
        assert await read(await asked) == [10]
        assert router.ready and router.max_model_len == 500


async def test_a_refusal_is_logged_once(caplog):
    async with routing(ScriptedWorker("d", token="secret"), wait=False) as (router, d):
        await until(lambda: d.hellos >= 3)
        assert not router.ready
        assert caplog.text.count("the fleet token is wrong") == 1


async def test_workers_that_differ_are_not_paired_and_the_log_names_the_field(caplog):
    other = ScriptedWorker("p", fingerprint={"revision": "a", "dtype": "float16"})
    async with routing(other, "d", local_prefill_tokens=0) as (router, p, d):
        asked = router.ask()
        assert (await d.expect(Generate)).decode is None
        assert await p.hears_nothing()
        asked.cancel()
        await d.expect(Cancel)
    (warning,) = [record.message for record in caplog.records if "paired" in record.message]
    assert "dtype" in warning and "revision" not in warning


async def test_an_update_that_makes_no_sense_costs_only_a_new_snapshot(caplog):
    caplog.set_level(logging.ERROR)
    async with routing(ScriptedWorker("d", [Cached(1, 0, "", pack(SYSTEM))])) as (router, d):
        d.say(cache=[Cached(3, 2, "", pack([1]))])
        await until(lambda: d.hellos == 2 and router.ready)
        assert router.fleet.cached.match("", pack(SYSTEM)).checkpoints == {"d": len(SYSTEM)}
        assert "cannot apply" in caplog.text


async def test_a_reply_sent_back_before_its_checkpoint_is_reported_finds_its_worker(monkeypatch):
    monkeypatch.setattr(requests, "PRESUMED_S", 0.2)
    async with routing("p", "d") as (router, p, d):
        asked = router.ask()
        d.emit((await d.expect(Generate)).job, 0, SYSTEM, "stop")
        asked = router.ask([1, 2, 3, *await read(await asked), 7, 7])
        d.emit((await d.expect(Generate)).job, 0, [10], "length")
        assert await read(await asked) == [10] and p.commands.empty()
        await until(lambda: router.fleet.cached.size() == (0, 0))


def busy_holder():
    holder = ScriptedWorker("d1", [Cached(1, 0, "", pack(SYSTEM))])
    holder.say(running=100)
    return holder


@pytest.mark.parametrize("end", ["pushed", "failed", "died", "silence"])
async def test_jobs_wait_for_one_push_of_their_prefix_however_it_ends(end, monkeypatch):
    monkeypatch.setattr(pushes, "MIN_PATIENCE_S", 1.0 if end == "silence" else 60)
    async with routing(busy_holder(), "d2") as (router, d1, d2):
        asked = [router.ask([*SYSTEM, tail, tail]) for tail in (1, 2, 3)]
        push = await d1.expect(Push)
        assert (push.tokens, push.peer.id) == (pack(SYSTEM), "d2")
        asked[1].cancel()
        await d2.expect(Cancel)
        assert await d2.hears_nothing() and d1.commands.empty()
        if end == "died":
            d1.die()
        elif end != "silence":
            d1.say(Pushed(push.id, end == "pushed"))
        for tail in (1, 3):
            job = (await d2.expect(Generate)).job
            assert job.tokens == pack([*SYSTEM, tail, tail])
            d2.emit(job, 0, [tail], "stop")
        assert [await read(each) for each in await asyncio.gather(*asked[::2])] == [[1], [3]]


async def test_a_job_is_told_where_it_leaves_a_prefix_that_has_no_checkpoint_there():
    async with routing(ScriptedWorker("d", [Cached(1, 0, "", pack(SYSTEM))])) as (router, d):
        asked = router.ask(SYSTEM[:3000] + [7] * 100, hints=(3090,))
        job = await d.begin(10)
        assert job.hints == (3000, 3090)
        (await asked).close()
        assert router.metric("missed_checkpoint_tokens_total") == 3000
