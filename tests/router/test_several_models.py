"""One router in front of several models' scripted workers."""

import asyncio
import contextlib

import pytest

from baton.protocol.messages import Cached
from baton.protocol.tokens import pack
from baton_router.generation import GenerationError
from baton_router.membership import Membership
from baton_router.models import Models
from baton_router.options import RouterOptions
from tests.router.scripted import Router, ScriptedWorker, info, load, read, until

pytestmark = pytest.mark.anyio

QWEN, LLAMA = {"architecture": "Qwen"}, {"architecture": "Llama"}


def three_models(**options):
    """A base model, a fine-tune of it, and a model of another family."""
    routers = []
    for name, identity in ("base", QWEN), ("tuned", QWEN), ("llama", LLAMA):
        routers.append(Router(RouterOptions(**options), f"org/{name}", (name, f"{name}-alias")))
        routers[-1].fleet.identity = identity
    models = Models(routers)
    for router in routers:
        router.models = models
    return models


@contextlib.asynccontextmanager
async def routing(*workers, **options):
    addresses = tuple([(await worker.listen()).info.address for worker in workers])
    models = three_models(workers=addresses, **options)
    links = asyncio.create_task(Membership(models).run())
    try:
        await until(lambda: len(list(models.workers())) == len(workers))
        yield models.dispatchers
    finally:
        links.cancel()
        await asyncio.wait([links])
        for worker in workers:
            worker.die()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"names": ("tuned",), "model": "org/base", "identity": QWEN}, "tuned"),
        ({"names": ("gone", "tuned-alias"), "identity": QWEN}, "tuned"),
        ({"model": "org/tuned", "identity": QWEN}, "tuned"),
        ({"model": "/weights", "identity": LLAMA}, "llama"),
        ({}, "base"),
        ({"model": "/weights", "identity": QWEN}, "it could serve base or tuned"),
        ({"names": ("other",), "identity": QWEN}, "it serves other, which this router does not"),
        ({"names": ("llama",), "identity": QWEN}, "it serves another model or tokenizer"),
        ({"model": "org/llama", "identity": QWEN}, "it serves another model or tokenizer"),
        ({"identity": {"architecture": "Bamba"}}, "no model here has its architecture"),
    ],
)
async def test_a_worker_goes_to_its_own_model_or_to_none(fields, expected):
    dispatcher, worker = three_models().join(info("d", **fields), load(), print)
    assert (worker.view.foreign or dispatcher.name).startswith(expected)
    assert dispatcher.ready == (not worker.view.foreign)


async def test_a_router_of_one_model_does_not_use_a_fine_tune_that_has_another_name():
    router = Router(RouterOptions(), "org/base")
    Models([router]).join(info("d", names=("tuned",)), load(), print)
    assert not router.ready


async def test_a_prefix_that_one_model_has_cached_draws_no_request_for_another():
    warm = ScriptedWorker("d1", [Cached(1, 0, "", pack([1, 2]))], names=("base",))
    cold = ScriptedWorker("d2", names=("tuned",))
    async with routing(warm, cold) as (base, tuned, _):
        asked = tuned.ask([1, 2, 3])
        cold.emit(await cold.begin(10), 1, [11], "length")
        assert await read(await asked) == [10, 11]
        assert warm.commands.empty()
        counts = [base.metric("fleet_checkpoints", model=name) for name in ("base", "tuned")]
        assert counts == [1, 0]
        assert base.metric("generated_tokens_total", model="tuned") == 2


async def test_a_model_that_is_overloaded_or_absent_leaves_the_others_alone():
    busy, idle = ScriptedWorker("d1", names=("base",)), ScriptedWorker("d2", names=("tuned",))
    async with routing(busy, idle, max_queued_requests=1, no_worker_timeout=0.2) as routers:
        base, tuned, llama = routers
        waiting, orphan = base.ask(), llama.ask()
        with pytest.raises(GenerationError, match="overloaded"):
            await base.ask()

        asked = tuned.ask()
        idle.emit(await idle.begin(10), 1, [11], "length")
        assert await read(await asked) == [10, 11]
        with pytest.raises(GenerationError, match="No decode worker"):
            await orphan
        waiting.cancel()
        shed = [base.metric("requests_total", outcome="shed", model=each.name) for each in routers]
        assert shed == [1, 0, 0]
