"""The latency of each cache tier, as ratios within one run, on real Redis and shards in Ray actors.

The embedder and the composer are stubs with the default models' sizes, except in the last metric, which runs the real
composer. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import numpy as np

from latenthive.actors.runtime import rpc
from latenthive.cluster.services.start import start_services
from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.memory_hierarchy.cache.settings import CacheSettings
from latenthive.memory_hierarchy.memory import Memory
from latenthive.protocols.access import EVERYONE, Principal
from latenthive.protocols.changes import Vectors
from latenthive.protocols.codec import compute_digest
from latenthive.protocols.latents import ComposerInput, ComposerRequest, ComposerVersion, Latents, Span
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Role, Trajectory

DIMENSIONS, LATENT_COUNT, HIDDEN_SIZE, AGENT_COUNT, ACTOR_COUNT = 384, 8, 576, 64, 4
ROLE = Role("assistant", "Answers the question.")
QUERY = Query("How long does it take for a new card to arrive?")

Read = Callable[[], Awaitable[object]]


async def embed_texts(texts: list[str]) -> Vectors:
    vectors = np.array(
        [np.random.default_rng(int(compute_digest(text), 16)).standard_normal(DIMENSIONS) for text in texts]
    )
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


async def compose_latents(request: ComposerRequest, version: ComposerVersion) -> Latents:
    await asyncio.sleep(0.05)
    return Latents(
        bytes(4 * LATENT_COUNT * HIDDEN_SIZE),
        LATENT_COUNT,
        "user",
        ComposerInput(tuple(range(1000, 1064)), (Span(20, 24, 0.9, True),)),
    )


class RecallActor:
    def __init__(self, bank: Bank, redis_url: str) -> None:
        self._memory = Memory(bank, embed_texts, compose_latents, redis_url)

    async def connect(self) -> None:
        await self._memory.wait_until_ready()

    async def recall_concurrently(self, query: Query, agent_count: int) -> int:
        """Returns the number of composer calls that this actor made."""
        sessions = [self._memory.session(Principal(f"agent-{index}")) for index in range(agent_count)]
        await asyncio.gather(*(session.recall(query, ROLE) for session in sessions))
        return self._memory.get_stats().composer_calls


async def measure_read_seconds(read: Read, concurrency: int, read_count: int) -> float:
    async def repeat_reads() -> None:
        for _ in range(read_count // concurrency):
            await read()

    started_at = time.perf_counter()
    await asyncio.gather(*(repeat_reads() for _ in range(concurrency)))
    return (time.perf_counter() - started_at) / (read_count // concurrency * concurrency)


def print_metric(name: str, value: float, target: str, is_target_met: bool) -> bool:
    print(f"{name:<58}{value:>9.3g}   target {target}{'' if is_target_met else '   MISSED'}", flush=True)
    return is_target_met


async def measure_tiers(directory: Path, redis_url: str, round_count: int) -> bool:
    settings = BankSettings()
    manifest = open_manifest(directory, "stand-in", DIMENSIONS, settings)
    bank = Bank(
        [rpc.spawn_actor(Shard, directory, n, manifest, settings, label=f"Shard {n}") for n in range(manifest.shards)]
    )
    await bank.grant(EVERYONE)
    await bank.publish_composer(ComposerVersion(0, "stand-in"))
    cached_memory = Memory(bank, embed_texts, compose_latents, redis_url)
    uncached_memory = Memory(bank, embed_texts, compose_latents, redis_url, cache=CacheSettings(local_megabytes=0))
    local_session, redis_session = cached_memory.session(Principal("near")), uncached_memory.session(Principal("far"))
    await local_session.remember(
        Trajectory(f"{n}", f"When will card number {n} reach me?", "card_arrival") for n in range(1000)
    )
    await local_session.recall(QUERY, ROLE)

    # A hit needs two values, the search and the latents. The bare GET fetches their bytes as one.
    client = uncached_memory.redis.client
    keys = [key for kind in ("search", "latents") async for key in client.scan_iter(f"latenthive:*:{kind}:*")]
    await client.set("bare", b"".join([await client.get(key) for key in keys]))
    reads: dict[str, tuple[Read, int, int]] = {
        "bare GET": (lambda: client.get("bare"), 1, 200),
        "Redis hit": (lambda: redis_session.recall(QUERY, ROLE, "eventual"), 1, 200),
        "local hit": (lambda: local_session.recall(QUERY, ROLE, "eventual"), 1, 200),
        f"Redis hit, {AGENT_COUNT} at a time": (
            lambda: redis_session.recall(QUERY, ROLE, "eventual"),
            AGENT_COUNT,
            10 * AGENT_COUNT,
        ),
        f"strong read, {AGENT_COUNT} at a time": (
            lambda: local_session.recall(QUERY, ROLE, "strong"),
            AGENT_COUNT,
            10 * AGENT_COUNT,
        ),
    }
    times = [[await measure_read_seconds(*arguments) for arguments in reads.values()] for _ in range(1 + round_count)][
        1:
    ]
    if (
        set(uncached_memory.get_stats().searches) | set(uncached_memory.get_stats().latents) != {"redis"}
        or cached_memory.get_stats().composer_calls != 1
    ):
        raise SystemExit(f"The reads were not served by the expected tiers: {uncached_memory.get_stats()}")
    print(f"{await client.strlen('bare')} bytes a hit; medians of {round_count} interleaved rounds")
    for name, column in zip(reads, zip(*times, strict=True), strict=True):
        print(f"{name:<58}{statistics.median(column) * 1e6:>9.1f} µs")

    actors = [rpc.spawn_actor(RecallActor, bank, redis_url, label=f"Agents {n}") for n in range(ACTOR_COUNT)]
    await asyncio.gather(*(actor.connect() for actor in actors))
    composer_call_count = sum(
        await asyncio.gather(
            *(actor.recall_concurrently(Query("A new question"), AGENT_COUNT // ACTOR_COUNT) for actor in actors)
        )
    )
    await asyncio.gather(cached_memory.close(), uncached_memory.close())

    redis_ratio, local_ratio, strong_ratio = (
        statistics.median(row[a] / row[b] for row in times) for a, b in [(1, 0), (2, 0), (3, 4)]
    )
    return all(
        [
            print_metric("Redis hit / bare GET", redis_ratio, "at most 3", redis_ratio <= 3),
            print_metric("local hit / bare GET", local_ratio, "below 1", local_ratio < 1),
            print_metric(
                f"rate of strong reads / of Redis hits, {AGENT_COUNT} at a time",
                strong_ratio,
                "at least 0.5",
                strong_ratio >= 0.5,
            ),
            print_metric(
                f"composer calls for {AGENT_COUNT} agents in {ACTOR_COUNT} actors on one key",
                composer_call_count,
                "1",
                composer_call_count == 1,
            ),
        ]
    )


def measure_roles() -> bool:
    from roles import measure_role_cost

    from latenthive.memory_hierarchy.model_settings import ModelSettings

    cost = measure_role_cost(ModelSettings())
    ratio, difference = statistics.median(cost.batched_ratios), cost.max_difference
    return all([
        print_metric("five roles on one query / one role", ratio, "at most 2", ratio <= 2),
        print_metric("largest difference from composing each role alone", difference, "below 1e-4", difference < 1e-4),
    ])  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-model", action="store_true", help="skip the metric that runs the real composer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory, start_services() as services:
        is_target_met = asyncio.run(measure_tiers(Path(temp_directory), services.redis_url, options.rounds))
    return 0 if (options.no_model or measure_roles()) and is_target_met else 1


if __name__ == "__main__":
    sys.exit(main())
