import asyncio
import contextlib
import threading

import pytest

from baton.engine import grammar as grammar_module
from baton.engine.grammar import Grammars
from baton.lanes import LaneFull
from baton.loading.source import resolve
from baton.options import ModelOptions
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.worker import intake as intake_module
from baton.worker.intake import Intake, Preparer
from tests.router.scripted import until

pytestmark = pytest.mark.anyio

PADDING = " " * 20_000  # which makes a grammar a large one


class HeldGrammars(Grammars):
    """A large grammar compiles only once the test lets it."""

    def __init__(self, folder):
        super().__init__(resolve(ModelOptions(model=str(folder)), weights=False))
        self.go, self.compiled = threading.Event(), []

    def _compile(self, grammar):
        self.compiled.append(grammar.strip())
        assert threading.current_thread() is not threading.main_thread()
        assert PADDING not in grammar or self.go.wait(30)
        return super()._compile(grammar)


class Desk:
    def __init__(self, grammars, intake):
        self.grammars, self.intake, self.delivered = grammars, intake, {}

    def take(self, request, word=None, large=False, may_refuse=True, group=""):
        grammar = word and f'start: "{word}"{PADDING * large}'
        sampling = Sampling(max_tokens=1, grammar=grammar)
        fields = {"tokens": pack([5]), "prompt_len": 1, "sampling": sampling, "group": group}
        job = Job(request=request, attempt=0, **fields)
        self.intake.take(request, job, may_refuse, lambda it: self.delivered.update({request: it}))


@contextlib.asynccontextmanager
async def desk(folder):
    grammars = HeldGrammars(folder)
    async with asyncio.TaskGroup() as tasks:
        try:
            yield Desk(grammars, Intake(Preparer(grammars), tasks))
        finally:
            grammars.go.set()


async def test_a_large_grammar_is_compiled_once_and_holds_up_only_the_jobs_that_have_it(
    llama_folder,
):
    async with desk(llama_folder) as it:
        for choice in range(300):
            it.take(f"large{choice}", "a", large=True, group="g")
        it.take("small", "b")
        it.take("plain")
        await until(lambda: "small" in it.delivered)
        assert list(it.delivered) == ["plain", "small"]
    assert list(it.delivered)[2:] == [f"large{choice}" for choice in range(300)]
    assert all(each.constraint for each in list(it.delivered.values())[1:])
    assert sorted(it.grammars.compiled) == ['start: "a"', 'start: "b"']


async def test_a_full_lane_refuses_a_new_job_but_not_a_running_stream(llama_folder, monkeypatch):
    monkeypatch.setattr(intake_module, "WAITING_GRAMMARS", 2)
    async with desk(llama_folder) as it:
        for word in "abc":
            it.take(word, word, large=True)
        it.take("resumed", "d", large=True, may_refuse=False)
        await until(lambda: it.delivered)
    refused = [name for name, each in it.delivered.items() if isinstance(each, LaneFull)]
    assert (refused, len(it.delivered)) == (["c"], 4)


async def test_a_job_that_is_dropped_while_it_waits_costs_no_compile(llama_folder):
    async with desk(llama_folder) as it:
        it.take("kept", "a", large=True)
        it.take("dropped", "b", large=True)
        await until(lambda: it.grammars.compiled)
        it.intake.drop("dropped")
    assert (list(it.delivered), it.grammars.compiled) == (["kept"], ['start: "a"'])


@pytest.mark.parametrize(("limit", "value"), [("KEPT_GRAMMARS", 2), ("KEPT_CHARS", 25)])
async def test_few_grammars_are_kept_and_no_job_depends_on_it(
    llama_folder, monkeypatch, limit, value
):
    monkeypatch.setattr(grammar_module, limit, value)
    async with desk(llama_folder) as it:
        for word in "abcdef":
            it.take(word, word)
    assert sum(it.grammars.has(f'start: "{word}"') for word in "abcdef") == 2
    assert [bool(each.constraint) for each in it.delivered.values()] == [True] * 6
