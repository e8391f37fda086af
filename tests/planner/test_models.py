"""The planner against the metrics of a router with several models."""

import pytest
from prometheus_client import generate_latest

from baton.protocol.messages import PoolCount
from baton_planner.main import Sizer
from baton_planner.options import ClusterOptions, PlannedModel, PolicyOptions
from baton_planner.routers import Routers, parse
from baton_router.dispatch import Dispatcher
from baton_router.models import Models
from baton_router.options import RouterOptions
from tests.router.scripted import info, load

FULL = load(running=200, pages=PoolCount(16000, 100, 0, 0))


class Pools(dict):
    """In place of a model's Deployments."""

    size = dict.__getitem__
    resize = dict.__setitem__


@pytest.fixture
def reader(monkeypatch):
    def reader(planned, **loads):
        models = Models([Dispatcher(RouterOptions(), name) for name in loads])
        for dispatcher in models.dispatchers:
            dispatcher.fleet.join(info("d"), loads[dispatcher.name])
        routers = Routers(("127.0.0.1:1",), planned)
        scrapes = parse(generate_latest(models.registry).decode())
        monkeypatch.setattr(routers, "_scrape", lambda address: scrapes)
        routers.read(0)
        return routers

    return reader


def test_only_the_model_that_is_short_of_workers_gets_more(reader):
    routers = reader(["idle", "busy"], busy=FULL, idle=load())
    pools = {name: Pools(prefill=1, decode=1) for name in ("idle", "busy")}
    sizers = [
        Sizer(PlannedModel(name, ClusterOptions(), PolicyOptions()), own)
        for name, own in pools.items()
    ]
    for now in range(10, 100, 10):
        for sizer, reading in zip(sizers, routers.read(now), strict=True):
            sizer.resize(reading)
    assert (pools["idle"]["decode"], pools["busy"]["decode"]) == (1, 2)


def test_a_router_from_before_the_second_model_speaks_only_for_the_first(reader):
    first, second = reader(["a", "b"], a=FULL).read(10)
    assert (first.pools["decode"].running, second) == (200, None)


@pytest.mark.parametrize(("planned", "said"), [("", "several models"), ("c", "no model c")])
def test_a_model_that_the_routers_lack_is_named_once_and_not_sized(reader, caplog, planned, said):
    routers = reader([planned], a=FULL, b=FULL)
    assert routers.read(10) == routers.read(20) == [None]
    assert caplog.text.count(said) == 1
