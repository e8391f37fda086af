"""The memory and the files behind the cache's tiers. `baton.cache` decides what goes there."""
