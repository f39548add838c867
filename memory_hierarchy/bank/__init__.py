"""The memory layer: durable shards and the client that merges them."""
