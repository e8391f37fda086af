"""Baton's library. It imports no service."""
