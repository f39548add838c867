"""The cache layer: a local tier over shared Redis."""
