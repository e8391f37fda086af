"""Ends a child process with its parent, which holds the other end of its standard input."""

import fcntl
import os
import signal
import sys
import threading


def die_with_parent(whom: int) -> None:
    """`whom` is this process's id, or the negative of its group's."""
    if sys.platform == "linux":
        # The kernel sends the signal when the pipe closes, even if this process is frozen.
        fcntl.fcntl(0, fcntl.F_SETOWN, whom)
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        """For other systems, and for a parent that was gone already."""
        os.read(0, 1)
        os.kill(whom, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
