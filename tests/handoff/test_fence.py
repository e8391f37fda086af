"""What the fence assumes of NIXL and of the kernel, tried on the real ones."""

import signal
import subprocess
import sys
import time

import msgspec
import pytest
from msgspec.structs import replace

from baton.handoff.agent import Agent
from baton.handoff.fence import cannot_copy_directly, this_process
from baton.protocol.peers import Process
from tests.support.servers import ROOT, wait_until
from tests.support.writer import FILL, one_page

pytest.importorskip("nixl")


@pytest.mark.parametrize("transport", ["default", "tcp"])
def test_no_write_lands_once_the_agent_and_the_senders_process_are_gone(transport, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    if transport == "tcp":
        monkeypatch.setenv("UCX_TLS", "tcp")
    command = [sys.executable, "-m", "tests.support.writer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, bufsize=1, text=True, **pipes) as sender:
        answers = (line.split(maxsplit=1)[1] for line in sender.stdout if line.startswith("answer"))
        process = msgspec.json.decode(next(answers), type=Process)
        pools = one_page()
        page, agent = pools.pages[1], Agent(pools)
        target = msgspec.json.encode(agent.target).decode()

        def write_after_a_freeze(meanwhile):
            page.zero_()
            sender.send_signal(signal.SIGSTOP)
            try:
                print(target, file=sender.stdin)
                assert not cannot_copy_directly(process, this_process())
                meanwhile()
            finally:
                sender.send_signal(signal.SIGCONT)
            return next(answers).strip()

        def destroy_agent():
            nonlocal agent
            agent = None

        assert write_after_a_freeze(lambda: None) == "landed"
        assert bool((page == FILL).all())

        # A direct copy may still land here, which is why the process has to be gone as well.
        outcome = write_after_a_freeze(destroy_agent)
        if transport == "tcp":
            assert (outcome, bool(page.any())) == ("failed", False)

        print(*[target] * 20, sep="\n", file=sender.stdin)
        sender.kill()
        wait_until(lambda: cannot_copy_directly(process, this_process()))
        page.zero_()
        time.sleep(0.3)
        assert not page.any()


def test_a_process_is_known_by_more_than_its_pid():
    me = this_process()
    assert not cannot_copy_directly(me, me)
    assert cannot_copy_directly(replace(me, started=me.started - 1), me)
    assert cannot_copy_directly(replace(me, machine="another"), me)
    assert not cannot_copy_directly(replace(me, pid_namespace="another", started=0), me)
