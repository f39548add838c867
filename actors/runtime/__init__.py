"""What every actor runs on: RPC, serialization, concurrency, and CPU and heap management."""
