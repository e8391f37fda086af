"""One real worker, and a test that speaks to it as a router would."""

import asyncio
import contextlib
import signal

import pytest

from baton.protocol.connection import RefusedError, dial
from baton.protocol.messages import (
    VERSION,
    Generate,
    Hello,
    Job,
    Returned,
    Sampling,
    Switch,
    Update,
)
from baton.protocol.tokens import pack
from tests.support.servers import start_worker

pytestmark = pytest.mark.anyio

ENDLESS = Job(
    request="r", attempt=0, tokens=pack([5, 6]), prompt_len=2, sampling=Sampling(max_tokens=16000)
)


@pytest.fixture(scope="module")
def worker(llama_folder):
    flags = ["--served-model-name", "m", "--drain-timeout", 1]
    with start_worker("decode", llama_folder, *flags) as worker:
        worker.wait_for_output("is ready")
        yield worker


async def switching(worker, role):
    """The worker has a sequence that nobody moves. Returns its role so far, and the connection."""
    connection, info = await dial(worker.address, Hello(VERSION, "", "test", "router", True))
    connection.send(Generate(ENDLESS))
    while not (await connection.receive(Update)).outputs:
        pass
    connection.send(Switch(role))
    while not (await connection.receive(Update)).load.draining:
        pass
    return info.role, connection


async def last_notices(connection):
    notices = []
    with contextlib.suppress(ConnectionError):
        while True:
            notices += (await asyncio.wait_for(connection.receive(Update), 20)).notices
    connection.abort()
    return notices


async def test_a_named_worker_refuses_a_router_that_would_not_check_the_name(worker):
    with pytest.raises(RefusedError, match="too old to tell models apart"):
        await dial(worker.address, Hello(VERSION, "", "test", "router"))


async def test_a_switch_that_times_out_gives_its_sequences_back_and_goes_ahead(worker):
    _, connection = await switching(worker, "prefill")
    (notice,) = await last_notices(connection)
    assert isinstance(notice, Returned) and notice.cause == "draining"


async def test_sigterm_during_a_switch_ends_the_worker(worker):
    role, connection = await switching(worker, "decode")
    assert role == "prefill"
    worker.signal(signal.SIGTERM)
    await last_notices(connection)
    assert worker.wait() == 0
