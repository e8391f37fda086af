"""`baton status`: a router's view of the fleet, as a table."""

import time
from typing import Any

import httpx
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.errors import SetupError
from baton_launcher.options import StatusOptions

_COLOURS = {"ready": "green", "draining": "yellow", "stalled": "red"}


def show(options: StatusOptions) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 160  # a pipe has no width, and rich would cut the ids to fit 80
    if not options.watch:
        console.print(_table(_fetch(options)))
        return
    with Live(_table(_fetch(options)), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(_table(_fetch(options)), refresh=True)
            except SetupError as error:
                live.update(Text(str(error), "red"), refresh=True)


def _fetch(options: StatusOptions) -> list[dict[str, Any]]:
    base = options.url.rstrip("/").removesuffix("/v1")
    # A router with no admin key wants its API key from its own machine.
    key = options.admin_key or options.api_key
    headers = {"Authorization": f"Bearer {key.split()[0]}"} if key and key.strip() else {}
    try:
        response = httpx.get(f"{base}/admin/workers", headers=headers, timeout=10)
        if response.status_code in (401, 403):
            raise SetupError(f"{base} wants a key: give --admin-key, or set BATON_ADMIN_KEY.")
        if response.status_code == 404:
            raise SetupError(f"{base} has no /admin: give a router's own URL, not an ingress's.")
        workers: list[dict[str, Any]] = response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        problem = str(error).partition("\n")[0]
        raise SetupError(f"No answer from {base} ({problem}): check --url.") from None
    return workers


def _table(workers: list[dict[str, Any]]) -> Table:
    roles = [worker["role"] for worker in workers]
    groups = {tuple(sorted(worker["fingerprint"].items())) for worker in workers}
    caption = f"{roles.count('prefill')} prefill and {roles.count('decode')} decode workers"
    if len(groups) > 1:
        caption += f", in {len(groups)} groups that cannot be paired"
    table = Table(caption=caption, caption_justify="left", box=None, pad_edge=False)
    for name in "Worker", "Address", "State", "Revision":
        table.add_column(name, no_wrap=name == "Worker")
    for name in "Running", "Waiting", "Queued tokens", "Pages used", "Slots used", "Step", "Link":
        table.add_column(name, justify="right")
    for worker in sorted(workers, key=lambda each: (each["role"] != "prefill", each["id"])):
        step, link = worker["decode_step_s"], worker["link_bytes_per_s"]
        table.add_row(
            worker["id"],
            Text(worker["address"]),
            Text(worker["state"], _COLOURS.get(worker["state"], "")),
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
