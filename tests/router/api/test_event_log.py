import pytest

from baton.lanes import Lanes
from baton.protocol.messages import Sampling
from baton_router.api.stored.event_log import EventLog, Start
from baton_router.api.stored.records import Records
from baton_router.generation import Delta, Generation
from baton_router.stores.memory import MemoryStore

pytestmark = pytest.mark.anyio

GENERATION = Generation("request", b"", Sampling(max_tokens=99, logit_bias={7: 1.0}))


def say(log, tokens):
    """Only every third token gives an event, as when a character takes three."""
    log.add([{"type": "response.created", "sequence_number": 0}])
    for token in range(tokens):
        event = {"type": "delta", "sequence_number": 1 + token // 3, "delta": str(token)}
        log.add([event] * (token % 3 == 0), Delta(0, [token], None, None))


@pytest.mark.parametrize("step", [1, 2, 4, 5])
async def test_each_token_is_logged_once_however_often_the_holder_changes(step):
    records = Records(MemoryStore(2**20, 60), Lanes("bodies", {0: 1}, 8))
    log = EventLog(records, "key", "0", await records.new_fields(b"{}", b"{}"))
    log.begin(Start(GENERATION, None, 0))
    for tokens in range(step, 21, step):
        say(log, tokens)
        assert await log.write() == "written"
        await records.store.seize("key", str(tokens))
        log = await EventLog.load(records, "key", str(tokens))
        generation, progress = await log.resumed(None)
        logged = [token for delta in progress.deltas for token in delta.tokens]
        assert (generation, logged) == (GENERATION, list(range(len(logged))))
        assert len(logged) > tokens - 3
