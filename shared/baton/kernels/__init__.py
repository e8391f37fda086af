"""Each operation twice under one signature: plain torch, and CUDA."""
