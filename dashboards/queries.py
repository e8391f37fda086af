"""The PromQL of the dashboards.

Every router reports the whole fleet, so `baton_fleet_*` series are combined with max, and then
added up over the chosen models. The others count one router's requests, and are summed. With one
model the label `model` is absent, which the variable's "All" matches.
"""

FLEET = 'fleet="$fleet"'
OF_NO_MODEL = {
    "redis_up",
    "process_cpu_seconds_total",
    "tenant_limited_total",
    "tenant_running_requests",
}


def series(name: str, where: str = "") -> str:
    model = "" if name in OF_NO_MODEL else 'model=~"$model"'
    return f"baton_{name}{{{', '.join(filter(None, [FLEET, model, where]))}}}"


def rates(name: str, where: str = "") -> str:
    return f"rate({series(name, where)}[$__rate_interval])"


def total(query: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}({query})"


def rate(name: str, where: str = "", by: str = "") -> str:
    return total(rates(name, where), by)


def of_each_model(query: str, by: str = "") -> str:
    return f"max by (model{by and ', '}{by}) ({query})"


def fleet(name: str, by: str = "", where: str = "") -> str:
    return total(of_each_model(series(f"fleet_{name}", where), by), by)


def fleet_rate(name: str, by: str = "role") -> str:
    return total(of_each_model(rates(f"fleet_{name}_total"), by), by)


def quantile(name: str, q: float, by: str = "le") -> str:
    return f"histogram_quantile({q}, {rate(f'{name}_seconds_bucket', by=by)})"


def quantiles(name: str) -> dict[str, str]:
    return {f"p{percent}": quantile(name, percent / 100) for percent in (50, 90, 99)}


def mean(name: str) -> str:
    return f"{rate(f'{name}_seconds_sum')} / {rate(f'{name}_seconds_count')}"


def share_in_use(memory: str) -> str:
    used = fleet(memory, "role", 'state="used"')
    return f"{used} / {total(fleet(memory, 'role, state'), 'role')}"
