"""One file per model family, their shared layers, and the weight loader."""
