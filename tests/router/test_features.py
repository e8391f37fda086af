"""In a rolling upgrade, no worker gets a sampling field that it would skip."""

import pytest

from baton.protocol.messages import FEATURES, Cancel, Generate, Migrate, ThinkingBudget
from baton.protocol.tokens import pack
from baton_router.generation import GenerationError
from tests.router.scripted import ScriptedWorker, read, routing

pytestmark = pytest.mark.anyio

CLOSE = 50
BUDGET = ThinkingBudget(2, CLOSE)
NEEDED_AT_ONCE = [
    {"allowed_token_ids": pack([9])},
    {"bad_words": ((8,),)},
    {"thinking_budget": ThinkingBudget(0, CLOSE)},
]


def new(name):
    return ScriptedWorker(name, features=FEATURES)


@pytest.mark.parametrize("fields", NEEDED_AT_ONCE)
async def test_a_new_field_passes_over_old_workers_of_both_roles(fields):
    async with routing("p", "d1", new("d2"), local_prefill_tokens=0) as (router, *_, d2):
        asked = router.ask(**fields)
        job = (await d2.expect(Generate)).job
        assert all(getattr(job.sampling, name) == value for name, value in fields.items())
        d2.emit(job, 0, [9], "stop")
        assert await read(await asked) == [9]


async def test_with_only_old_workers_the_refusal_names_the_field():
    async with routing("d", no_worker_timeout=0) as (router, _):
        with pytest.raises(GenerationError, match="too old for bad_words"):
            await router.ask(bad_words=((8,),))


async def test_a_draining_worker_hands_such_a_reply_only_to_a_new_one():
    async with routing(new("d1"), "d2", new("d3")) as (router, d1, _, d3):
        asked = router.ask(bad_words=((8,),))
        job = await d1.begin(10)
        reply = await asked
        d1.say(draining=True)
        assert (await d1.expect(Migrate)).peer.id == d3.info.id
        d1.emit(job, 1, [11], "stop")
        assert await read(reply) == [10, 11]


@pytest.mark.parametrize("second", [CLOSE, 11], ids=["closed in time", "still thinking"])
async def test_an_old_worker_runs_a_reply_as_far_as_its_thinking_budget(second):
    async with routing("d1", new("d2")) as (router, d1, d2):
        asked = router.ask(thinking_budget=BUDGET)
        job = await d1.begin(10)
        assert (job.sampling.max_tokens, job.sampling.thinking_budget) == (2, None)
        reply = await asked
        d1.emit(job, 1, [second], "length")
        await d1.expect(Cancel)
        worker, budget = (d1, None) if second == CLOSE else (d2, BUDGET)
        job = (await worker.expect(Generate)).job
        assert (job.sampling.max_tokens, job.sampling.thinking_budget) == (100, budget)
        worker.emit(job, 2, [12], "length")
        assert await read(reply) == [10, second, 12]
