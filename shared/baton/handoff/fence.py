"""When a sender that never said its writes had ended can no longer write.

A direct copy needs the sender's process, on this machine. Bytes sent over a network need the
agent that they were sent to. So memory is safe once the process is out of reach and that agent
is destroyed. Silence proves nothing: a frozen sender's write lands when it wakes.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from baton.protocol.peers import Process


def this_process(others: Iterable[int] = ()) -> Process:
    """`others` are the pids of the worker's other ranks."""
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    place = machine, os.readlink("/proc/self/ns/pid")
    ranks = tuple(Process(*place, pid, _started(pid)) for pid in others)
    return Process(*place, os.getpid(), _started(os.getpid()), ranks)


def cannot_copy_directly(sender: Process, receiver: Process) -> bool:
    return all(_out_of_reach(rank, receiver) for rank in (sender, *sender.others))


def _out_of_reach(sender: Process, receiver: Process) -> bool:
    if sender.machine != receiver.machine:
        return True
    if sender.pid_namespace != receiver.pid_namespace:
        return False  # another container: its pid means nothing here
    try:
        process = psutil.Process(sender.pid)
        reused = _started(sender.pid) != sender.started
        return reused or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return True


def _started(pid: int) -> float:
    """In ticks since boot, which no change of the wall clock moves."""
    return float(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
