"""`baton drain` and `baton scale`: they ask a router to change its fleet, and wait for it."""

import time
from contextlib import closing
from typing import Any

from baton.errors import SetupError
from baton_launcher.client import RouterClient
from baton_launcher.options import AdminOptions, DrainOptions, ScaleOptions

POLL_S = 0.2

Worker = dict[str, Any]  # as /admin/workers lists it


def drain(options: DrainOptions, admin: AdminOptions) -> None:
    with closing(RouterClient(admin.url, admin.api_key, admin.admin_key)) as router:
        workers = router.call("/admin/workers")
        worker = _find(workers, options.worker)
        name, path = worker["id"], f"/admin/workers/{worker['id']}"
        if options.switch_to:
            router.call(f"{path}/switch", {"role": options.switch_to})
            print(f"{name} is a {options.switch_to} worker.")
            return
        if _is_last(worker, workers) and not options.force:
            raise SetupError(
                f"No other decode worker could take the streams of {name}: "
                "add one first, or give --force."
            )
        router.call(f"{path}/drain", {})
        while listed := [each for each in router.call("/admin/workers") if each["id"] == name]:
            if listed[0]["state"] == "stalled":
                raise SetupError(
                    f"{name} has stalled, so it cannot drain. Its streams have moved: "
                    f"end process {worker['pid']} at {worker['address']}."
                )
            time.sleep(POLL_S)
    print(f"{name} has drained.")


def scale(options: ScaleOptions, admin: AdminOptions) -> None:
    body = {"model": options.model, "prefill": options.prefill, "decode": options.decode}
    with closing(RouterClient(admin.url, admin.api_key, admin.admin_key)) as router:
        workers = router.call("/admin/scale", body)
    roles = [worker["role"] for worker in workers if worker["state"] == "ready"]
    print(f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers are ready.")


def _find(workers: list[Worker], name: str) -> Worker:
    for worker in workers:
        if name in (worker["id"], worker["address"]):
            return worker
    raise SetupError(f"There is no worker {name}: give an id or an address from `baton status`.")


def _is_last(worker: Worker, workers: list[Worker]) -> bool:
    def pool(each: Worker) -> list[Any]:
        return [each.get(key) for key in ("served_model_name", "fingerprint", "role", "state")]

    is_decoding = (worker["role"], worker["state"]) == ("decode", "ready")
    return is_decoding and sum(pool(each) == pool(worker) for each in workers) == 1
