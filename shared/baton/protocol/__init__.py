"""Typed messages between processes, and the connection that carries them."""
