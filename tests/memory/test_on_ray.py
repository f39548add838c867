import asyncio
import runpy
from pathlib import Path

import pytest
import ray
from fakes import DIMENSIONS, FakeEmbedder
from memory_harness import make_trajectory

from latenthive.actors.runtime import rpc
from latenthive.cluster.services.redis_server import launch_redis
from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.memory_hierarchy.memory import Memory
from latenthive.protocols.access import OWNER
from latenthive.protocols.reads import Query


@pytest.mark.parametrize(
    "level", ["strong", "eventual", *(pytest.param(level, marks=pytest.mark.slow) for level in ("bounded", "causal"))]
)
async def test_consistency_level_holds_for_32_agents_under_every_fault(ray_cluster, tmp_path, level):
    run_trial = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coherence.py"))["run_trial"]
    with launch_redis() as server:
        result = await run_trial(level, 2000, tmp_path, server.wait_until_started()[0])
    assert result.verdict.ok, result.verdict.anomalies[:3]
    assert result.verdict.operations > 2000 and not result.wrong_latents
    assert level != "eventual" or result.as_strong.counts["stale-read"]


async def test_shard_crash_neither_loses_nor_duplicates_writes(ray_cluster, tmp_path):
    settings = BankSettings(shards=1)
    shard = rpc.spawn_actor(
        Shard, tmp_path, 0, open_manifest(tmp_path, "fake", DIMENSIONS, settings), settings, label="Shard"
    )
    memory = Memory(Bank([shard]), FakeEmbedder())

    async def write_entries(writer_index):
        agent = memory.session(OWNER)
        for write_index in range(10):
            if (writer_index, write_index) == (0, 5):
                ray.kill(shard.handle, no_restart=False)
            await agent.remember([make_trajectory("A", f"{writer_index} {write_index}")])
            assert await agent.compare_and_set(f"count {writer_index}", write_index or None, write_index + 1)

    try:
        await memory.wait_until_ready()
        initial_incarnation = memory.view.incarnation
        await asyncio.gather(*map(write_entries, range(16)))
        assert len((await memory.session(OWNER).retrieve(Query("capital", k=200))).hits) == 160
        assert (await memory.bank.get_stats()).entry_count == 160 and memory.view.incarnation != initial_incarnation
    finally:
        await memory.close()
        rpc.stop_actor(shard)
