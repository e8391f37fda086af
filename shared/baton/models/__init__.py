"""One short file for each family, from its config keys and tensor names to layers."""
