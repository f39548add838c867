"""The vector index of a shard. It is derived from the log, and can always be rebuilt from it."""
