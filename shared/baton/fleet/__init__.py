"""Membership: which workers exist, from a fixed list or from Redis."""
