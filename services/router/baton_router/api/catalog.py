"""The models that the API offers, and which of them a request is for."""

from collections.abc import Sequence

import msgspec

from baton_router.api.exchange import Exchange
from baton_router.api.served import Served, not_served


class _Addressed(msgspec.Struct):
    model: str | None = None


_peek = msgspec.json.Decoder(_Addressed).decode


class Catalog:
    def __init__(self, models: Sequence[Served]) -> None:
        self.models = models
        self.options = models[0].options  # for those that are the same in every model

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

    def choose(self, exchange: Exchange) -> Served:
        """By the body's `model`, or else the first. The rest of the body is skipped, not built."""
        if len(self.models) == 1:
            exchange.record.model = self.models[0].name
            return self.models[0]
        try:
            name = _peek(exchange.body).model
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            name = None  # any model can say what is wrong with the body
        return self.named(name, exchange) if name else self.models[0]
