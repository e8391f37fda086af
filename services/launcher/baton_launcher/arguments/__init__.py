"""Reads a command line, Baton's or vLLM's, and rewrites it into plain flags for Typer."""
