"""What a router does to bring pools to a size, against scripted workers."""

import asyncio

import pytest
from msgspec.structs import replace

from baton.protocol.messages import Drain, Switch
from baton_router.fleet import WorkerView
from baton_router.scaling import CannotChange, Scaler, plan
from tests.router.scripted import ScriptedWorker, info, load, routing


def planned(wanted, **fields):
    """For two prefill and three decode workers. The higher its number, the less busy one is."""
    views = [
        WorkerView(info(name, **{"can_switch": True} | fields), load(running=9 - int(name[1])))
        for name in ("p1", "p2", "d1", "d2", "d3")
    ]
    changes = plan(views, wanted)
    return changes.start, [view.id for view in changes.switch], [view.id for view in changes.drain]


@pytest.mark.parametrize(
    ("wanted", "start", "switch", "drain"),
    [
        ({"prefill": 2, "decode": 3}, [], [], []),
        ({"decode": 5}, ["decode", "decode"], [], []),
        ({"decode": 1}, [], [], ["d3", "d2"]),
        ({"prefill": 3, "decode": 1}, [], ["d3"], ["d2"]),
        ({"prefill": 1, "decode": 5}, ["decode"], ["p2"], []),
        ({"prefill": 0, "decode": 2}, [], [], ["p2", "p1", "d3"]),
    ],
)
def test_the_least_busy_spare_worker_switches_before_any_is_started(wanted, start, switch, drain):
    assert planned(wanted) == (start, switch, drain)


@pytest.mark.parametrize("lacks", ["can_switch", "can_hand_off"])
def test_a_worker_that_cannot_switch_is_replaced(lacks):
    assert planned({"prefill": 3, "decode": 2}, **{lacks: False}) == (["prefill"], [], ["d3"])


@pytest.mark.anyio
async def test_a_worker_leaves_only_once_the_one_that_switches_is_back():
    workers = [ScriptedWorker(name, can_switch=True) for name in ("p1", "p2", "d")]
    workers[1].load = load(running=1)
    async with routing(*workers) as (router, p1, p2, _):
        scaler = Scaler(router, None)
        scaling = asyncio.create_task(scaler.scale({"prefill": 0, "decode": 2}))
        assert (await p1.expect(Switch)).role == "decode"
        with pytest.raises(CannotChange, match="being scaled already"):
            await scaler.scale({"decode": 1})
        assert await p2.hears_nothing()

        p1.info = replace(p1.info, role="decode")
        p1.connections[0].abort()
        await p2.expect(Drain)
        assert not scaling.done()
        p2.die()
        await scaling
        assert router.metric("lost_workers_total") == 0


@pytest.mark.anyio
async def test_what_cannot_be_done_whole_changes_nothing():
    async with routing("p", "d1", "d2") as (router, *workers):
        scaler = Scaler(router, None)
        with pytest.raises(CannotChange, match="only `baton serve` can start any"):
            await scaler.scale({"prefill": 0, "decode": 3})
        with pytest.raises(CannotChange, match="it is too old"):  # it would hang up on a Switch
            await scaler.switch(router.workers["p"], "decode")
        assert all(await asyncio.gather(*(worker.hears_nothing() for worker in workers)))


@pytest.mark.anyio
async def test_a_fleet_in_the_middle_of_a_rollout_is_not_scaled():
    async with routing("d1", ScriptedWorker("d2", fingerprint={"revision": "b"})) as (router, *_):
        with pytest.raises(CannotChange, match="finish the rollout"):
            await Scaler(router, None).scale({"decode": 1})
