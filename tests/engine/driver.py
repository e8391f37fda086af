"""Runs an engine in this process, for tests that look inside it."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton.protocol.adapters import namespace
from baton.protocol.messages import Failed, Job, Output, PromptScored, Sampling, Started
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from baton.worker.ranks.group import RankGroup


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    cached: int | None = None
    finish: str | None = None
    error: str | None = None


class Driver:
    def __init__(self, folder, *, overlap=True, **options):
        own = {
            name: options.pop(name) for name in ModelOptions.__struct_fields__ if name in options
        }
        model = ModelOptions(model=str(folder), **own)
        options = {"device": "cpu", "kv_cache_tokens": 8192, "state_slots": 32} | options
        self.source = source = resolve(model, weights=True)
        self.group = RankGroup(EngineOptions(**options))
        self.engine = self.group.start_engine(source)
        self.engine.overlap = overlap
        self.scheduler = self.engine.scheduler
        self.pools = self.engine.runner.pools
        self.replies = defaultdict(Reply)
        self._names = map(str, itertools.count())

    def poison(self):
        """Fill all memory that no one holds with NaN."""
        memory = self.scheduler.memory
        for ledger, pool in ((memory.pages, self.pools.pages), (memory.slots, self.pools.slots)):
            free = ledger.take(ledger.free)
            pool[torch.tensor(free, dtype=torch.long)] = 0xFF
            ledger.release(free)
        if not self.scheduler.seated:
            self.pools.journals[1:] = 0xFF

    def submit(self, prompt, max_tokens, *, reply=(), hints=(), salt="", adapter="", **sampling):
        sampling = Sampling(max_tokens=max_tokens, **{"temperature": 0, "logprobs": 0} | sampling)
        job = Job(
            request=next(self._names),
            attempt=0,
            tokens=pack([*prompt, *reply]),
            prompt_len=len(prompt),
            sampling=sampling,
            hints=hints,
            salt=namespace(adapter, salt),
            adapter=adapter,
        )
        self.scheduler.add(Sequence(job, "router"))
        return self.replies[job.request]

    def step(self):
        busy = self.engine.step()
        for _, item in self.scheduler.outbox:
            reply = self.replies[item.request]
            match item:
                case Output():
                    assert reply.finish is None, "a token followed the end"
                    reply.tokens += item.tokens
                    reply.logprobs += [each.logprob for each in item.logprobs or ()]
                    reply.finish = item.finish
                case Started():
                    reply.cached = item.cached_tokens
                case PromptScored():
                    reply.prompt_logprobs = item.logprobs
                case Failed():
                    reply.error = item.reason
        self.scheduler.outbox.clear()
        return busy

    def finish(self):
        while self.step():
            pass
        assert not self.scheduler.sequences
        for ledger in (self.scheduler.memory.pages, self.scheduler.memory.slots):
            assert ledger.available == ledger.total

    def generate(self, prompt, max_tokens, **options):
        reply = self.submit(prompt, max_tokens, **options)
        self.finish()
        return reply
