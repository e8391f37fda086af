"""A whole fleet in real processes, under faults. CHAOS_SCALE multiplies the length of the runs."""
