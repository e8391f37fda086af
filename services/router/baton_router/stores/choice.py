"""The store that a router's options ask for."""

from baton_router.options import RouterOptions
from baton_router.stores.memory import MemoryStore
from baton_router.stores.redis import RedisStore
from baton_router.stores.store import Store


def open_store(options: RouterOptions) -> Store | None:
    limits = options.max_stored_bytes, options.stored_response_ttl
    if not options.store_responses:
        return None
    return RedisStore(options.redis, *limits) if options.redis else MemoryStore(*limits)
