"""Which LoRA adapters a worker holds, as its routers come, go and change their minds."""

import queue
import shutil

import pytest

from baton.protocol.adapters import Adapter, Change, KeepAdapters, ReadAdapter, namespace
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.worker import adapters
from baton.worker.adapters import AdapterKeeper
from baton.worker.checks import objection_to
from tests.engine.driver import Driver
from tests.support.adapters import adapter_for


class Bench:
    """The test's thread stands for the engine's."""

    def __init__(self, folder):
        driver, self.posts, self.in_use = Driver(folder, enable_lora=True), queue.Queue(), set()
        self.held = driver.engine.runner.adapters
        self.keeper = AdapterKeeper(self.held, driver.group, self.posts.put, lambda: self.in_use)
        for router in "ab":
            self.keeper.router_joined(router)

    def tell(self, router, command, loads=False):
        self.keeper.obey(router, command)
        self.keeper.advance()
        while loads and self.keeper._is_loading:
            self.posts.get(timeout=60)()
        return self.keeper.news_for(router)

    def read(self, folder):
        return self.tell("a", ReadAdapter(1, "x", str(folder)), loads=True).reading.result


@pytest.fixture
def bench(llama_folder):
    return Bench(llama_folder)


def test_an_adapter_is_dropped_once_no_router_and_no_sequence_needs_it(bench, llama_folder):
    adapter = bench.read(adapter_for(llama_folder).folder)
    for router in "ab":
        bench.tell(router, KeepAdapters([Change("x", 1, adapter, "")], [adapter]))
    unloaded = KeepAdapters([Change("x", 2, None, "")], [])
    assert bench.tell("a", unloaded).held == [adapter.digest]
    assert bench.keeper.news_for("b").changes == unloaded.changes

    bench.in_use.add(adapter.digest)
    bench.keeper.router_left("b")
    assert bench.tell("a", unloaded) is None and bench.held.packed
    bench.in_use.clear()
    assert bench.tell("a", unloaded).held == [] and not bench.held.packed


def test_other_files_at_the_path_never_pass_for_a_version(
    bench, llama_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(adapters, "RETRY_S", 0)
    wanted, other = (adapter_for(llama_folder, seed).folder for seed in (0, 1))
    adapter = Adapter("x", str(tmp_path), Bench(llama_folder).read(wanted).digest)
    shutil.copytree(other, tmp_path, dirs_exist_ok=True)
    report = bench.tell("a", KeepAdapters([], [adapter]), loads=True)
    assert report.held == [] and "files have changed" in report.failures[adapter.digest]

    shutil.copytree(wanted, tmp_path, dirs_exist_ok=True)
    report = bench.tell("a", KeepAdapters([], [adapter]), loads=True)
    assert (report.held, report.failures) == ([adapter.digest], {})


def test_a_job_of_the_base_model_may_not_use_an_adapters_salt():
    def objection(adapter):
        fields = {"request": "r", "attempt": 0, "tokens": pack([1]), "prompt_len": 1}
        job = Job(
            **fields, sampling=Sampling(max_tokens=1), salt=namespace("11", ""), adapter=adapter
        )
        return objection_to(job, 9, 9, False)

    assert objection("11") is None and "another adapter" in objection("")
