import pytest
from memory_harness import MemoryHarness


@pytest.fixture
async def harness(tmp_path):
    async with MemoryHarness(tmp_path) as harness:
        yield harness


@pytest.fixture
async def redis_harness(tmp_path, redis_server):
    """A harness whose processes share a real Redis."""
    async with MemoryHarness(tmp_path, redis_server.url) as harness:
        yield harness
