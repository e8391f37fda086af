"""The cache layout, page and slot accounting, the prefix tree, the tiers' policy. No torch."""
