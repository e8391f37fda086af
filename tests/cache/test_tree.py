from baton.cache.memory import Memory
from baton.protocol.tokens import pack
from tests.scheduler.device import LAYOUTS


def file(memory, tokens):
    """As a sequence does that computes `tokens` and ends."""
    match = memory.tree.match("", pack(tokens))
    holding, source = memory.resume(match, len(tokens))
    memory.tree.credit(match, ())
    memory.tree.file("", pack(tokens), holding.pages, holding.slot)
    memory.release(holding)
    memory.release(source)


def depth(memory, tokens):
    return memory.tree.match("", pack(tokens)).resume


def test_a_checkpoint_that_saves_little_goes_before_an_older_one_that_saves_much():
    memory = Memory(LAYOUTS["hybrid"], pages=200, slots=16)
    file(memory, [1] * 4000)
    file(memory, [2] * 5)
    for first in range(3, 18):
        file(memory, [first] * 200)
    assert (depth(memory, [1] * 4000), depth(memory, [2] * 5)) == (4000, 0)


def test_a_checkpoint_in_use_outlasts_a_flood_and_an_unused_one_does_not():
    memory = Memory(LAYOUTS["hybrid"], pages=400, slots=16)
    file(memory, [1] * 500)
    file(memory, [2] * 5000)
    for first in range(3, 100):
        file(memory, [first] * 500)
        if first % 10 == 0:
            file(memory, [1] * 500 + [first] * 20)
    assert (depth(memory, [1] * 500), depth(memory, [2] * 5000)) == (500, 0)


def test_pages_go_with_the_last_checkpoint_that_reaches_them():
    memory = Memory(LAYOUTS["hybrid"], pages=20, slots=4)
    file(memory, [1] * 128)
    file(memory, [1] * 640)
    shallow, deep = memory.tree.checkpoints.values()
    memory.tree.evict(shallow)
    assert memory.pages.cached == 10
    memory.tree.evict(deep)
    assert memory.pages.free == 20


def test_a_hybrid_resumes_only_at_a_checkpoint_and_attention_anywhere():
    for layout, wanted in (("hybrid", 100), ("DeepSeek-V4", 100), ("attention only", 250)):
        memory = Memory(LAYOUTS[layout], pages=20, slots=4)
        file(memory, [1] * 100)
        file(memory, [1] * 300)
        assert depth(memory, [1] * 250 + [2] * 100) == wanted


def test_a_page_holds_whole_entries_of_every_tensor():
    layout = LAYOUTS["DeepSeek-V4"]
    assert layout.page_tokens == 128
    assert [placed.shape[:2] for placed in layout.in_page] == [(21, 32), (21, 32), (20, 1)]
