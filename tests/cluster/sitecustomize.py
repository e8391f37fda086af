"""Python loads this in the test's workers, which find it beside their weights.

It slows each step, so that a small model's streams outlast a rollout without using up a core.
The file /tmp/freeze hangs the engine, and leaves the worker's other threads running.
"""

import time
from pathlib import Path

from baton.engine.runner import Runner

STEP_S = 0.05
FREEZE = Path("/tmp/freeze")
forward = Runner.forward


def slow_forward(runner, step):
    if FREEZE.exists():
        FREEZE.unlink()
        time.sleep(3600)
    time.sleep(STEP_S)
    return forward(runner, step)


Runner.forward = slow_forward
