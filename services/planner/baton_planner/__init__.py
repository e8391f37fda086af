"""Sizes the prefill pool and the decode pool of a fleet on Kubernetes."""
