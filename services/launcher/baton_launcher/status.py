"""`baton status`: a router's view of the fleet, as a table."""

import time
from contextlib import closing
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.errors import SetupError
from baton_launcher.client import RouterClient
from baton_launcher.options import StatusOptions

_COLOURS = {"ready": "green", "draining": "yellow", "stalled": "red", "foreign": "red"}


def show(options: StatusOptions) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 240  # a pipe has no width, and rich would cut the ids to fit 80
    with closing(RouterClient(options.url, options.api_key, options.admin_key, 10)) as router:
        first = _render(router.call("/admin/workers"))
        if not options.watch:
            console.print(first)
            return
        with Live(first, console=console, auto_refresh=False) as live:
            while True:
                time.sleep(1)
                try:
                    live.update(_render(router.call("/admin/workers")), refresh=True)
                except SetupError as error:
                    live.update(Text(str(error), "red"), refresh=True)


def _render(workers: list[dict[str, Any]]) -> Group:
    unused = [
        Text(f"{worker['id']} is unused: {reason}.", "red")
        for worker in workers
        if (reason := worker.get("unused_reason"))
    ]
    return Group(_table(workers), *unused)


def _table(workers: list[dict[str, Any]]) -> Table:
    own = [worker for worker in workers if worker["state"] != "foreign"]
    roles = [worker["role"] for worker in own]
    models = {worker.get("served_model_name") for worker in own}
    groups = {(w.get("served_model_name"), *sorted(w["fingerprint"].items())) for w in own}
    caption = f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers"
    if len(models) > 1:
        caption += f" of {len(models)} models"
    if len(groups) > len(models):
        caption += f", in {len(groups)} groups that cannot be paired"
    table = Table(caption=caption, caption_justify="left", box=None, pad_edge=False)
    for name in "Worker", "Address", "State", "Model", "Revision":
        table.add_column(name, no_wrap=name == "Worker", overflow="fold")
    for name in "Running", "Waiting", "Queued tokens", "Pages used", "Slots used", "Step", "Link":
        table.add_column(name, justify="right")
    table.add_column("Role")  # an id keeps the role that its worker began in
    for worker in sorted(workers, key=_order):
        served = worker.get("served_model_name") if len(models) > 1 else None
        step, link = worker["decode_step_s"], worker["link_bytes_per_s"]
        table.add_row(
            worker["id"],
            Text(worker["address"]),
            Text(worker["state"], _COLOURS.get(worker["state"], "")),
            Text(served or worker.get("model") or "-"),
            worker["fingerprint"]["revision"][:8],
            *(str(worker[field]) for field in ("running", "waiting", "queued_tokens")),
            _used(worker["pages"]),
            _used(worker["slots"]),
            f"{step * 1e3:.1f} ms" if step else "-",
            f"{link / 1e9:.2f} GB/s" if link else "-",
            worker["role"],
        )
    return table


def _order(worker: dict[str, Any]) -> tuple[str, bool, str]:
    return worker.get("served_model_name") or "", worker["role"] != "prefill", worker["id"]


def _used(pool: dict[str, int]) -> str:
    if not pool["total"]:
        return "-"
    text = f"{pool['total'] - pool['free'] - pool['cached']}/{pool['total']}"
    return f"{text} ({pool['quarantined']} quarantined)" if pool["quarantined"] else text
