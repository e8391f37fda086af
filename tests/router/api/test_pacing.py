import asyncio
from itertools import pairwise

import pytest

from baton_router.api.pacing import REQUESTS_PER_TURN, Pacing

pytestmark = pytest.mark.anyio


async def test_a_burst_begins_in_order_a_few_in_each_turn_and_none_waits_for_another_to_end():
    begun, counts, end = [], [0], asyncio.Event()

    async def app(scope, receive, send):
        begun.append(scope)
        await end.wait()

    paced = Pacing(app)
    burst = asyncio.gather(*(paced(number, None, None) for number in range(200)))
    for _ in range(50):
        await asyncio.sleep(0)
        counts.append(len(begun))
    end.set()
    await burst
    assert max(later - earlier for earlier, later in pairwise(counts)) == REQUESTS_PER_TURN
    assert counts[-1] == 200 and begun == list(range(200))
