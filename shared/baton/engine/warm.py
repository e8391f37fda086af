"""Compiles and captures everything that serving can need, before the first request."""

from baton.engine.runner import Runner


def warm_up(runner: Runner, capture: bool) -> None:
    runner.prepare(capture)
