"""Production scheduler, prefix tree and placement, run on measured step times."""
