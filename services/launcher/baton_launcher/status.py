"""`baton status`: a router's view of the fleet, as a table."""

import time
from typing import Any

import httpx
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.errors import SetupError
from baton_launcher.options import StatusOptions

_COLOURS = {"ready": "green", "draining": "yellow", "stalled": "red", "foreign": "red"}


def show(options: StatusOptions) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 240  # a pipe has no width, and rich would cut the ids to fit 80
    if not options.watch:
        console.print(_render(_fetch(options)))
        return
    with Live(_render(_fetch(options)), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(_render(_fetch(options)), refresh=True)
            except SetupError as error:
                live.update(Text(str(error), "red"), refresh=True)


def _fetch(options: StatusOptions) -> list[dict[str, Any]]:
    base = options.url.rstrip("/").removesuffix("/v1")
    # Both keys, because a router with no admin key wants its API key from its own machine.
    keys = [key.split()[0] for key in (options.admin_key, options.api_key) if key and key.strip()]
    headers = [("Authorization", f"Bearer {key}") for key in keys[:1]]
    headers += [("X-Api-Key", key) for key in keys[1:]]
    try:
        response = httpx.get(f"{base}/admin/workers", headers=headers, timeout=10)
        if response.status_code in (401, 403):
            raise SetupError(f"{base} {_wanted_key(response)}.")
        if response.status_code == 404:
            raise SetupError(f"{base} has no /admin: give a router's own URL, not an ingress's.")
        workers: list[dict[str, Any]] = response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        problem = str(error).partition("\n")[0]
        raise SetupError(f"No answer from {base} ({problem}): check --url.") from None
    return workers


def _wanted_key(refusal: httpx.Response) -> str:
    if refusal.status_code == 403:
        return (
            "has no admin key, so it answers only its own machine: run this there, "
            "or restart it with --admin-key"
        )
    if "API key" in refusal.text:
        return "wants its API key: give --api-key, or set BATON_API_KEY"
    return "wants its admin key: give --admin-key, or set BATON_ADMIN_KEY"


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
    groups = {tuple(sorted(worker["fingerprint"].items())) for worker in own}
    caption = f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers"
    if len(groups) > 1:
        caption += f", in {len(groups)} groups that cannot be paired"
    table = Table(caption=caption, caption_justify="left", box=None, pad_edge=False)
    for name in "Worker", "Address", "State", "Model", "Revision":
        table.add_column(name, no_wrap=name == "Worker", overflow="fold")
    for name in "Running", "Waiting", "Queued tokens", "Pages used", "Slots used", "Step", "Link":
        table.add_column(name, justify="right")
    for worker in sorted(workers, key=lambda each: (each["role"] != "prefill", each["id"])):
        step, link = worker["decode_step_s"], worker["link_bytes_per_s"]
        table.add_row(
            worker["id"],
            Text(worker["address"]),
            Text(worker["state"], _COLOURS.get(worker["state"], "")),
            Text(worker.get("model") or "-"),
            worker["fingerprint"]["revision"][:8],
            *(str(worker[field]) for field in ("running", "waiting", "queued_tokens")),
            _used(worker["pages"]),
            _used(worker["slots"]),
            f"{step * 1e3:.1f} ms" if step else "-",
            f"{link / 1e9:.2f} GB/s" if link else "-",
        )
    return table


def _used(pool: dict[str, int]) -> str:
    if not pool["total"]:
        return "-"
    text = f"{pool['total'] - pool['free'] - pool['cached']}/{pool['total']}"
    return f"{text} ({pool['quarantined']} quarantined)" if pool["quarantined"] else text
