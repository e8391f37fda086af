import pytest
import torch
from msgspec.structs import replace

from baton.cache.layout import CacheLayout, CacheTensor
from baton.cache.memory import Memory
from baton.engine.pools import Pools
from baton.handoff import quarantine as module
from baton.handoff.fence import this_process
from baton.handoff.quarantine import Quarantine
from baton.options import EngineOptions
from baton.worker.ranks.group import RankGroup
from baton.worker.ranks.movers import GroupMovers
from tests.support.servers import wait_until

pytest.importorskip("nixl")

PAGES = 16
ALIVE = this_process()
DEAD = replace(ALIVE, started=ALIVE.started - 1)


@pytest.fixture
def memory():
    return Memory(CacheLayout((CacheTensor("keys", "uint8", 1, (4,)),)), PAGES, 0)


@pytest.fixture
def quarantine(memory, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(module, "CHECK_S", 0)
    pools = Pools(memory.layout, PAGES, 0, 0, torch.device("cpu"))
    group = RankGroup(EngineOptions(device="cpu"))
    assert group.start_movers(pools, "UCX") is None
    mover = GroupMovers(pools, group)
    yield Quarantine(memory, mover, lambda call: call())
    mover.close()


def abandon(quarantine, memory, key, pages, process=ALIVE):
    holding = memory.allocate(pages * memory.layout.page_tokens)
    quarantine.add(key, holding, 0, process, quarantine.target.agent)


def test_a_dead_senders_memory_returns_only_once_no_handoff_uses_the_old_agent(quarantine, memory):
    def quarantined(in_use):
        quarantine.check([], in_use)
        return memory.pages.count().quarantined

    old = quarantine.target.agent
    abandon(quarantine, memory, ("dead", 1), 2, DEAD)
    abandon(quarantine, memory, ("frozen", 1), 3)
    wait_until(lambda: quarantined([old]) and quarantine.target.agent != old)
    assert [quarantined([old]) for _ in range(100)] == [5] * 100
    wait_until(lambda: quarantined([]) == 3)
    assert [quarantined([]) for _ in range(100)] == [3] * 100


def test_one_sender_cannot_fill_the_pool(quarantine, memory):
    abandon(quarantine, memory, ("a", 1), PAGES // 4)
    assert not quarantine.blocks("a")
    abandon(quarantine, memory, ("a", 2), 1)
    assert quarantine.blocks("a") and not quarantine.blocks("b")
    quarantine.lift(("a", 1))
    assert not quarantine.blocks("a")


def test_a_pool_that_stays_mostly_in_quarantine_calls_for_a_restart(
    quarantine, memory, monkeypatch
):
    monkeypatch.setattr(module, "PATIENCE_S", 0)
    abandon(quarantine, memory, ("a", 1), PAGES // 2)
    quarantine.check([], [])
    assert not quarantine.hopeless
    abandon(quarantine, memory, ("b", 1), 1)
    quarantine.check([], [])
    assert quarantine.hopeless
