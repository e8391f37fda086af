"""What a draining worker leaves behind on its successor, between real processes."""

import contextlib
import signal
import time

import pytest

from baton.worker.drain import PUSHING_S
from tests.support.faulty import start_faulty
from tests.support.reference import random_prompt
from tests.support.servers import route

pytest.importorskip("nixl")
pytestmark = pytest.mark.thorough


def test_a_drain_outlasts_a_slow_successor_and_leaves_nothing_in_quarantine(
    shallow_folder, tmp_path
):
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_faulty("decode", shallow_folder, folder=tmp_path / name))
            for name in "ab"
        ]
        server = stack.enter_context(route(shallow_folder, workers))
        server.complete(random_prompt(150))
        server.assert_clean()
        (pid,) = (each["pid"] for each in server.workers("decode") if each["accepted_jobs"])
        leaving, staying = workers if workers[0].pid == pid else workers[::-1]

        with staying.faults.on("hold_offers"):
            leaving.signal(signal.SIGTERM)
            staying.faults.wait_for("hold_offers")
            time.sleep(PUSHING_S + 2)
        assert leaving.wait() == 0
        server.assert_clean()
        assert server.total("received_bytes", "decode") > 0
        assert "fence off" not in staying.output
