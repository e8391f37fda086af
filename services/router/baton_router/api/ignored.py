"""Fields that Baton does not know. They do not fail a request, but nor do they pass unseen."""

import logging
import re
from collections.abc import Sequence

from baton_router.api.body import unsupported
from baton_router.api.exchange import Exchange
from baton_router.generation import Backend

log = logging.getLogger(__name__)

HEADER = "x-baton-ignored"
# Clients choose the names, so there is a bound on what they can put in a header and in the log.
_MOST_NAMED = 16
_MOST_LOGGED = 1024
_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^\w.-]", re.ASCII)


class IgnoredFields:
    def __init__(self, backend: Backend, strict: bool) -> None:
        self._backend = backend
        self._strict = strict
        self._logged: set[str] = set()

    def note(self, exchange: Exchange, names: Sequence[str]) -> None:
        """A request that is read a second time, once its images have come, counts once."""
        if not names:
            return
        if self._strict:
            raise unsupported(names[0][:100], "this field (--strict-requests)")
        listed = exchange.headers[HEADER].split(", ") if HEADER in exchange.headers else []
        for given in names[:_MOST_NAMED]:
            name = _UNSAFE.sub("?", given[:_LONGEST_NAME]) or "?"
            if name in listed:
                continue
            listed.append(name)
            self._backend.count_ignored_field()
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                log.warning("Ignoring the request field %s, which Baton does not support", name)
        exchange.headers[HEADER] = ", ".join(listed)
