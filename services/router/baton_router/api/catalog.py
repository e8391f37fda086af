"""The models that the API offers, and which of them a request is for."""

from collections.abc import Sequence
from functools import partial

import msgspec

from baton.lanes import Lane
from baton_router.api.exchange import Exchange
from baton_router.api.served import Served, not_served

_INLINE_BYTES = 2**20  # which take at most 3 ms to skip


class _Addressed(msgspec.Struct):
    model: str | None = None


def _name_in(body: bytes) -> str | None:
    """The rest of the body is skipped, not built. Any model can refuse a malformed one."""
    try:
        return msgspec.json.decode(body, type=_Addressed).model
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Catalog:
    def __init__(self, models: Sequence[Served]) -> None:
        self.models = models
        self.options = models[0].options  # for those that are the same in every model
        self._lane = Lane("names", 1, 0)  # --max-held-bytes bounds what waits here

    @property
    def ready(self) -> bool:
        """One model without workers must not take the router away from the others."""
        return any(served.backend.ready for served in self.models)

    def named(self, name: str, exchange: Exchange) -> Served:
        """No adapter hides another model."""
        for served in sorted(self.models, key=lambda each: name not in each.own_names):
            if name in served.names:
                served.check_allowed(name, exchange)
                return served
        raise not_served(name, self.models, exchange)

    async def choose(self, exchange: Exchange) -> Served:
        """By the body's `model`, or else the first."""
        if len(self.models) == 1:
            exchange.record.model = self.models[0].name
            return self.models[0]
        if len(exchange.body) <= _INLINE_BYTES:
            name = _name_in(exchange.body)
        else:
            name = await self._lane.run(partial(_name_in, exchange.body), may_refuse=False)
        return self.named(name, exchange) if name else self.models[0]
