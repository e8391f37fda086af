from itertools import takewhile
from operator import eq

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.protocol.tokens import pack
from baton_router.index import PrefixIndex

workers = st.sampled_from(["a", "b", "c"])
salts = st.sampled_from(["", "tenant"])
runs = st.lists(st.integers(0, 1), min_size=1, max_size=5).map(tuple)


class IndexAgainstAList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index = PrefixIndex()
        self.held = {}
        self.last_id = 0

    def file(self, worker, salt, whole, added, base):
        self.last_id += 1
        self.index.add(worker, self.last_id, salt, pack(added), base)
        self.held[worker, self.last_id] = (salt, whole)

    @rule(worker=workers, salt=salts, tokens=runs)
    def cache(self, worker, salt, tokens):
        self.file(worker, salt, tokens, tokens, 0)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), tokens=runs)
    def extend(self, data, tokens):
        worker, base = data.draw(st.sampled_from(list(self.held)))
        salt, before = self.held[worker, base]
        self.file(worker, salt, before + tokens, tokens, base)

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def evict(self, data):
        key = data.draw(st.sampled_from(list(self.held)))
        self.index.remove(*key)
        del self.held[key]

    @rule(worker=workers)
    def leave(self, worker):
        self.index.forget(worker)
        self.held = {key: value for key, value in self.held.items() if key[0] != worker}

    @invariant()
    def every_match_is_exact(self):
        for salt, whole in self.held.values():
            for prompt in (whole, whole[:-1], (*whole, 0, 1), (*whole[:-2], 7)):
                pages, checkpoints = {}, {}
                for (worker, _), (other_salt, tokens) in self.held.items():
                    shared = sum(takewhile(bool, map(eq, tokens, prompt))) * (other_salt == salt)
                    if shared:
                        pages[worker] = max(pages.get(worker, 0), shared)
                    if shared == len(tokens):
                        checkpoints[worker] = max(checkpoints.get(worker, 0), shared)
                match = self.index.match(salt, pack(prompt))
                assert (match.pages, match.checkpoints) == (pages, checkpoints)
                assert match.known == max(pages.values(), default=0)

    @invariant()
    def it_stores_only_what_workers_hold(self):
        held = self.held.values()
        prefixes = {(salt, run[: end + 1]) for salt, run in held for end in range(len(run))}
        nodes, tokens = self.index.size()
        assert tokens == len(prefixes)
        assert nodes <= 2 * len(held)
        assert len(self.index) == len(held)


test_the_index_agrees_with_a_plain_list = IndexAgainstAList.TestCase
test_the_index_agrees_with_a_plain_list.settings = settings(
    max_examples=100, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
