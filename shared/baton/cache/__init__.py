"""A model's cache layout, page and slot accounting, and the prefix tree. No torch."""
