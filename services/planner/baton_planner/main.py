"""The planner's process: read the routers, decide, resize. It keeps no state worth saving."""

import logging
import signal
import threading
import time

from baton.protocol.messages import Role
from baton_planner.deployments import ClusterError, Deployments
from baton_planner.options import ClusterOptions, PolicyOptions
from baton_planner.policy import Policy
from baton_planner.reading import ROLES
from baton_planner.routers import Routers

log = logging.getLogger(__name__)


def run(cluster: ClusterOptions, options: PolicyOptions) -> None:
    """Runs until SIGTERM or SIGINT."""
    deployments, routers, policy = Deployments(cluster), Routers(cluster.routers), Policy(options)
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    owned: set[Role] = set()
    while not stop.is_set():
        try:
            wanted = {role: deployments.size(role) for role in ROLES}
            decisions = policy.decide(routers.read(time.monotonic()), wanted)
            for role, decision in decisions.items():
                changes = decision.size != wanted[role]
                if not cluster.dry_run and (changes or role not in owned):
                    deployments.resize(role, decision.size)
                    owned.add(role)
                log.log(
                    logging.INFO if changes else logging.DEBUG,
                    "%s pool from %d to %d: %s",
                    *(role, wanted[role], decision.size, decision.reason),
                )
        except ClusterError as error:
            log.warning("Kubernetes does not answer, so the pools stay as they are: %s", error)
        stop.wait(options.interval)
