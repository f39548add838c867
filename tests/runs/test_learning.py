"""LMPO raises the reward, with real actors and with latents that are read through Redis."""

import statistics
from dataclasses import dataclass

import pytest
from tiny_runs import read_stage_metrics, write_config

from latenthive.actors.tasks.base import Outcome
from latenthive.cluster import Hive

SETTINGS = {
    "team.name": "solo",
    "composer.readout": "projection",
    "sampling.max_new_tokens": 1,
    "memory.grow": False,
    "warm_start.steps": 0,
    "lmpo": {"steps": 12, "lr": 0.01, "max_lag": 0, "group_size": 32, "groups_per_step": 2, "validate_every": 100},
    "run.validation": 1,
    "bank.shards": 1,
    # With no local cache, an episode's second turn reads its latents from Redis.
    "cache.local_megabytes": 0,
}


@dataclass
class LowercaseTask:
    """Rewards a second reply of one lower-case letter, which is a tenth of the vocabulary."""

    id: str
    step_count: int = 0
    instructions = ""
    gold = "a"
    question = property(lambda self: f"thing {self.id}")

    def start(self):
        return LowercaseTask(self.id)

    async def step(self, action):
        self.step_count += 1
        return Outcome(done=self.step_count == 2, reward=float(len(action) == 1 and "a" <= action <= "z"))


@pytest.mark.timeout(600)
def test_lmpo_increases_mean_reward(ray_cluster, tmp_path, tiny_model, tiny_embedder):
    with Hive(tmp_path / "run", write_config(tmp_path, tiny_model, tiny_embedder, SETTINGS)) as hive:
        hive.train([LowercaseTask(name) for name in "abcd"])
        stats = hive.wait(hive.running.population.get_cache_stats())
    rows = read_stage_metrics(tmp_path / "run", "lmpo")
    rewards = [row["mean_reward"] for row in rows]
    assert sum(actor_stats.latents.get("redis", 0) for actor_stats in stats) > 100
    assert max(row["max_logprob_gap"] for row in rows) < 1e-4
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:2]) + 0.2, rewards
