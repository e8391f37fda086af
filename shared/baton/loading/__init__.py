"""A checkpoint's config, files and formats. It reads a rank's share of a tensor, and no more."""
