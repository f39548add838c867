"""Throughput, latency and memory against agents, engines and shards."""
