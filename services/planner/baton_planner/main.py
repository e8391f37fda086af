"""The planner's process: read the routers, decide, resize. It keeps no state worth saving."""

import logging
import signal
import threading
import time
from collections.abc import Sequence

from baton.errors import SetupError
from baton.protocol.messages import Role
from baton_planner.deployments import ClusterError, Deployments
from baton_planner.options import PlannedModel
from baton_planner.policy import Policy
from baton_planner.reading import ROLES, Reading
from baton_planner.routers import Routers

log = logging.getLogger(__name__)


def run(models: Sequence[PlannedModel]) -> None:
    """Runs until SIGTERM or SIGINT."""
    sizers = [Sizer(model, Deployments(model.cluster)) for model in models]
    routers = Routers(models[0].cluster.routers, [model.name for model in models])
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    while not stop.is_set():
        for sizer, reading in zip(sizers, routers.read(time.monotonic()), strict=True):
            try:
                sizer.resize(reading)
            except SetupError as error:  # one model's missing Deployment must not stop the others
                if len(sizers) == 1:
                    raise
                log.error("%s", error)
        stop.wait(models[0].policy.interval)


class Sizer:
    """Of one model's two pools."""

    def __init__(self, model: PlannedModel, deployments: Deployments) -> None:
        self._dry_run = model.cluster.dry_run
        self._prefix = f"{model.name}: " if model.name else ""
        self._deployments = deployments
        self._policy = Policy(model.policy)
        self._owned: set[Role] = set()

    def resize(self, reading: Reading | None) -> None:
        try:
            wanted = {role: self._deployments.size(role) for role in ROLES}
            for role, decision in self._policy.decide(reading, wanted).items():
                changes = decision.size != wanted[role]
                if not self._dry_run and (changes or role not in self._owned):
                    self._deployments.resize(role, decision.size)
                    self._owned.add(role)
                log.log(
                    logging.INFO if changes else logging.DEBUG,
                    "%s%s pool from %d to %d: %s",
                    *(self._prefix, role, wanted[role], decision.size, decision.reason),
                )
        except ClusterError as error:
            log.warning("Kubernetes does not answer, so the pools stay as they are: %s", error)
