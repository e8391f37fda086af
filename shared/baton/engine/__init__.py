"""The step loop, device pools, batches, CUDA graphs and sampling."""
