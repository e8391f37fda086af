"""Starts and leads a worker's further tensor-parallel ranks, which are processes of their own."""
