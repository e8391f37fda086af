"""Tensor parallelism: one worker whose model is split over several processes, its ranks."""
