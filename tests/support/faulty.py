"""The `baton` command, with faults that a test switches on and off while a worker runs.

A fault is on while a file of its name exists in the folder that FAULT_FOLDER names.
"""

import contextlib
import errno
import os
import signal
import sys
import time
from pathlib import Path

from tests.support.servers import start_worker, wait_until

SLOW_S = 0.05


class Faults:
    """The switches, as both the test and the worker see them."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @contextlib.contextmanager
    def on(self, name):
        (self.folder / f"{name}.struck").unlink(missing_ok=True)
        (self.folder / name).touch()
        try:
            yield
            assert self.has_struck(name), f"the fault {name} never struck"
        finally:
            (self.folder / name).unlink(missing_ok=True)

    def has_struck(self, name):
        return (self.folder / f"{name}.struck").exists()

    def wait_for(self, name):
        wait_until(lambda: self.has_struck(name), what=f"the fault {name}")

    def strikes(self, name, once=False):
        if not (self.folder / name).exists() or (once and self.has_struck(name)):
            return False
        (self.folder / f"{name}.struck").touch()
        return True


def start_faulty(role, model, *flags, folder, env=None, **options):
    """As `start_worker`. The process also has `faults`."""
    folder.mkdir(exist_ok=True)
    env = (env or {}) | {"FAULT_FOLDER": str(folder)}
    command = [sys.executable, "-m", __name__]
    process = start_worker(role, model, *flags, env=env, command=command, **options)
    process.faults = Faults(folder)
    return process


def _wrap(owner, name):
    """Replace a method with a function that gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *arguments: new(original, *arguments))


def _install(faults):
    from baton.cache import layout
    from baton.engine import calibration
    from baton.engine.runner import Runner
    from baton.handoff.agent import Agent, TransferError
    from baton.handoff.receiver import Receiver
    from baton.offload.folder import Folder
    from baton.scheduler.drafting import DraftCosts

    layout.MIN_PAGE_TOKENS = int(os.environ.get("FAULT_PAGE_TOKENS", layout.MIN_PAGE_TOKENS))
    # Drafts are free, so that how many a step gets does not depend on the machine's load.
    calibration._draft_costs = lambda *_: DraftCosts()
    doomed = set()

    @_wrap(Runner, "forward")
    def _(forward, runner, step):
        if faults.strikes("slow_steps"):
            time.sleep(SLOW_S)
        while faults.strikes("hold_steps"):
            time.sleep(0.01)
        if faults.strikes("device_error"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if step.decodes and faults.strikes("nan_slots"):
            runner.pools.slots.fill_(255)
        if step.decodes and faults.strikes("zero_slots"):
            runner.pools.slots.zero_()
        return forward(runner, step)

    @_wrap(Folder, "read")
    def _(read, folder, *arguments):
        while faults.strikes("hold_reads"):
            time.sleep(0.01)
        read(folder, *arguments)

    @_wrap(Folder, "_add")
    def _(add, folder, *arguments):
        if faults.strikes("full_disk"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        add(folder, *arguments)
        if faults.strikes("kill_in_write", once=True):
            (folder.root / "partial").write_bytes(b"half a file")
            signal.raise_signal(signal.SIGKILL)
        if faults.strikes("slow_disk"):
            time.sleep(SLOW_S)

    @_wrap(Receiver, "on_offer")
    def _(on_offer, receiver, offer, reply, objection):
        while faults.strikes("hold_offers"):
            time.sleep(0.01)
        on_offer(receiver, offer, reply, "a test" if faults.strikes("refuse") else objection)

    @_wrap(Agent, "prepare")
    def _(prepare, agent, target, pages, slots):
        if pages and faults.strikes("scramble"):  # they land in reverse order, with no error
            own, peers = zip(*pages, strict=True)
            return prepare(agent, target, list(zip(own, peers[::-1], strict=True)), slots)
        # Leave one piece out. All the others land, and then the write reports an error.
        if pages and slots and faults.strikes("lose_slot", once=True):
            handle = prepare(agent, target, pages, [])
        elif len(pages) > 2 and faults.strikes("lose_page", once=True):
            handle = prepare(agent, target, pages[:1] + pages[2:], slots)
        else:
            return prepare(agent, target, pages, slots)
        doomed.add(handle)
        return handle

    def outcome(landed, agent, handle):
        done = landed(agent, handle)
        if done and handle in doomed:
            doomed.remove(handle)
            raise TransferError("a test lost a piece")
        return done

    _wrap(Agent, "poll")(outcome)

    @_wrap(Agent, "post")
    def _(post, agent, handle):
        while faults.strikes("hold_writes"):
            time.sleep(0.01)
        if faults.strikes("slow_writes"):
            time.sleep(4 * SLOW_S)
        if faults.strikes("freeze", once=True):
            signal.raise_signal(signal.SIGSTOP)
        return outcome(post, agent, handle)


if __name__ == "__main__":
    from baton_launcher.cli import main

    _install(Faults(os.environ["FAULT_FOLDER"]))
    main()
