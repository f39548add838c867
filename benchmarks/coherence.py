"""Checks each consistency level, on real Ray and Redis, under every fault that can be injected.

32 agents in 4 actors read, write, forget and pass tokens while composers are published and a right is toggled.
Invalidations are delayed, dropped, duplicated and reordered; fills pause; Redis is flushed, rolled back and restarted.
The embedder and the composer are fakes. Exits with 1 unless every level passes and `eventual` fails as `strong`.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from latenthive.actors.runtime import rpc
from latenthive.cluster.services.redis_server import launch_redis
from latenthive.cluster.services.start import start_services
from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.memory_hierarchy.cache.client import REDIS_ERRORS, create_redis_client
from latenthive.memory_hierarchy.cache.faults import flush_redis, roll_back_redis, save_redis
from latenthive.memory_hierarchy.cache.settings import CacheSettings, FaultSettings
from latenthive.memory_hierarchy.io.history_files import Recorder, merge
from latenthive.memory_hierarchy.memory import Memory, MemoryStats, Session
from latenthive.protocols.access import DEFAULT_NAMESPACE, EVERYONE, Principal
from latenthive.protocols.changes import Vectors
from latenthive.protocols.checker import Verdict, check
from latenthive.protocols.codec import compute_digest
from latenthive.protocols.errors import AccessError
from latenthive.protocols.latents import ComposerInput, ComposerRequest, ComposerVersion, Latents
from latenthive.protocols.levels import LEVELS, ConsistencySettings, Level
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Role, Trajectory
from latenthive.protocols.versions import CausalToken

ACTOR_COUNT, AGENTS_PER_ACTOR, TASK_COUNT, DIMENSIONS = 4, 8, 120, 32
IN_FLIGHT = 4
ROLES = Role("solver", "solves"), Role("critic", "criticises")
RESTRICTED_NAMESPACE = "vault"
"""A second namespace, which the critics may read only some of the time."""
CONVERGE_SECONDS = 0.5
BANK_SETTINGS = BankSettings(lease_seconds=0.25)
OPERATION_WEIGHTS = {"recall": 70, "retrieve": 20, "message": 3, "remember": 3, "note": 0.5, "forget": 0.5, "record": 3}


async def embed_texts(texts: list[str]) -> Vectors:
    vectors = np.array(
        [np.random.default_rng(int(compute_digest(text), 16)).standard_normal(DIMENSIONS) for text in texts]
    )
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


async def compose_latents(request: ComposerRequest, version: ComposerVersion) -> Latents:
    return Latents(repr((request, version.digest)).encode(), 1, "user", ComposerInput((), ()))


def make_composer_version(number: int) -> ComposerVersion:
    """Weights recur under new numbers, as they do after a rollback."""
    return ComposerVersion(number, f"weights {number % 3}")


class Agents:
    """The agents of one actor."""

    def __init__(self, bank: Bank, redis_url: str, level: Level, parts_directory: Path, index: int, seed: int) -> None:
        faults = FaultSettings(
            seed=seed * ACTOR_COUNT + index, delay_seconds=0.01, jitter_seconds=0.1, drop=0.3, duplicate=0.2,
            reorder=0.2, pause_fills=0.03, pause_seconds=0.1,
        )  # fmt: skip
        # Half the actors are bounded in seconds alone, and half in versions too. One has a very small local cache.
        consistency = ConsistencySettings(
            level=level, max_seconds=0.2, max_versions=5 if index % 2 else None, converge_seconds=CONVERGE_SECONDS
        )
        cache = CacheSettings(local_megabytes=64 if index else 0.05, fill_lease_seconds=0.05)
        self._memory = Memory(
            bank, embed_texts, compose_latents, redis_url, consistency, cache, Recorder(parts_directory), faults
        )
        self._sessions = [
            self._memory.session(Principal(f"agent-{index}-{number}", ROLES[number % 2].name))
            for number in range(AGENTS_PER_ACTOR)
        ]
        self._rng = random.Random(faults.seed)
        self._written_ids: list[str] = []
        self._wrong_latents = 0

    async def run_operations(self, operations: int, in_flight: int, peers: list[Agents]) -> None:
        pending_operations = iter(
            self._rng.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=operations)
        )

        async def run_session(session: Session) -> None:
            for operation in pending_operations:
                with contextlib.suppress(AccessError):
                    await self._run_operation(session, operation, peers)
                await asyncio.sleep(0)

        await asyncio.gather(*map(run_session, self._sessions * in_flight))

    async def receive_token(self, token: CausalToken, task: int) -> None:
        """Receives a causal token, and immediately reads the entries of `task`."""
        session = self._rng.choice(self._sessions)
        session.observe(token)
        await session.retrieve(Query(f"question {task}"))

    async def read_all_and_close(self) -> tuple[MemoryStats, int]:
        """Reads every task once the writes have stopped, so that convergence is checked too."""
        await asyncio.gather(*(self._sessions[0].retrieve(Query(f"question {task}")) for task in range(TASK_COUNT)))
        await self._memory.close()
        return self._memory.get_stats(), self._wrong_latents

    async def _run_operation(self, session: Session, operation: str, peers: list[Agents]) -> None:
        rng = self._rng
        # Reads are more skewed than writes, so that results stay cached long enough to become stale.
        task = int(TASK_COUNT * rng.random() ** (2 if operation == "remember" else 6))
        namespace = RESTRICTED_NAMESPACE if rng.random() < 0.1 else DEFAULT_NAMESPACE
        excluded_task = f"task {task}" if rng.random() < 0.1 else ""
        query = Query(f"question {task}", rng.choice((1, 1, 1, 3)), excluded_task, (namespace,), ("successes", "notes"))
        if operation == "recall":
            role = rng.choice(ROLES)
            recall = await session.recall(
                query, role, composer=make_composer_version(0) if rng.random() < 0.1 else None
            )
            self._wrong_latents += recall.latents != await compose_latents(
                recall.retrieval.build_composer_request(query.text, role), recall.composer
            )
        elif operation == "retrieve":
            await session.retrieve(query)
        elif operation == "message":
            await rng.choice(peers).receive_token(session.token, task)
        elif operation == "record":
            key = f"record {rng.randrange(8)}"
            value = await session.get(key)
            await (session.compare_and_set(key, value, rng.random()) if task % 2 else session.put(key, rng.random()))
        elif operation == "remember" or not self._written_ids:
            trajectory = Trajectory(f"task {task}", query.text, f"answer {rng.randrange(1000)}")
            self._written_ids += filter(None, await session.remember([trajectory], namespace=namespace))
            await (session.retrieve(query) if task % 2 else rng.choice(peers).receive_token(session.token, task))
        elif operation == "note":
            await session.note(query.text, f"note {rng.random()}", sources=[rng.choice(self._written_ids[-8:])])
        else:
            await session.forget(rng.choice(self._written_ids[-8:]))


async def publish_composers(memory: Memory) -> None:
    for number in itertools.count(1):
        await asyncio.sleep(0.15)
        await memory.bank.publish_composer(make_composer_version(number))
        await memory.broadcast_version()


async def toggle_rights(bank: Bank) -> None:
    while True:
        await bank.grant("role:critic", RESTRICTED_NAMESPACE)
        await asyncio.sleep(0.3)
        await bank.revoke("role:critic", RESTRICTED_NAMESPACE)
        await asyncio.sleep(0.1)


async def restart_redis(url: str) -> None:
    """Shuts down the server that this script launched. Its supervisor restarts it empty."""
    async with contextlib.aclosing(create_redis_client(url)) as client:
        await client.shutdown(nosave=True)


async def inject_redis_faults(url: str, fault_counts: Counter[str]) -> None:
    for fault in itertools.cycle(["rollback", "flush", "restart", *["rollback", "flush", "rollback"] * 2]):
        await asyncio.sleep(0.1)
        with contextlib.suppress(*REDIS_ERRORS):
            snapshot = await save_redis(url) if fault == "rollback" else {}
            await asyncio.sleep(0.2)
            if fault == "rollback":
                await roll_back_redis(url, snapshot)
            else:
                await (flush_redis(url) if fault == "flush" else restart_redis(url))
            fault_counts[fault] += 1


@dataclass(frozen=True, slots=True)
class TrialResult:
    verdict: Verdict
    as_strong: Verdict
    wrong_latents: int
    """Recalls whose latents were not those of their own sources, role and composer."""
    tiers: Counter[str]
    redis_faults: Counter[str]
    check_seconds: float


async def run_trial(
    level: Level, operations: int, directory: Path, redis_url: str, seed: int = 0, in_flight: int = IN_FLIGHT
) -> TrialResult:
    """Leaves its history in `directory`."""
    manifest = open_manifest(directory / "bank", "stand-in", DIMENSIONS, BANK_SETTINGS)
    shards = [
        rpc.spawn_actor(Shard, directory / "bank", n, manifest, BANK_SETTINGS, label=f"Shard {n}")
        for n in range(manifest.shards)
    ]
    bank, recorder = Bank(shards), Recorder(directory / "parts")
    actors = [
        rpc.spawn_actor(Agents, bank, redis_url, level, directory / "parts", n, seed, label=f"Agents {n}", timeout=3600)
        for n in range(ACTOR_COUNT)
    ]
    memory, redis_faults, fault_tasks = Memory(bank, embed_texts, compose_latents, redis_url), Counter[str](), []
    try:
        await asyncio.gather(*map(rpc.wait_until_ready, [*shards, *actors]))
        await bank.begin_history(recorder)
        await bank.grant(EVERYONE)
        await bank.grant("role:solver", RESTRICTED_NAMESPACE)
        await bank.publish_composer(make_composer_version(0))
        fault_tasks = list(
            map(
                asyncio.create_task,
                [publish_composers(memory), toggle_rights(bank), inject_redis_faults(redis_url, redis_faults)],
            )
        )
        await asyncio.gather(
            *(actor.run_operations(-(-operations // ACTOR_COUNT), in_flight, actors) for actor in actors)
        )
        for fault_task in fault_tasks:
            if not fault_task.cancel():
                fault_task.result()
        await asyncio.sleep(CONVERGE_SECONDS + 0.1)
        results = await asyncio.gather(*(actor.read_all_and_close() for actor in actors))
    finally:
        for fault_task in fault_tasks:
            fault_task.cancel()
        await memory.close()
        recorder.close()
        for service in [*actors, *shards]:
            rpc.stop_actor(service)
    events = merge(directory / "parts", directory / "history.jsonl")
    start_time = time.perf_counter()
    verdict = check(events, level)
    seconds = time.perf_counter() - start_time
    tiers = sum((Counter[str](stats.searches) for stats, _ in results), Counter[str]())
    as_strong = verdict if level == "strong" else check(events, "strong")
    return TrialResult(verdict, as_strong, sum(wrong_count for _, wrong_count in results), tiers, redis_faults, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operations", type=int, default=100_000, help="the minimum number for each level")
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)
    parser.add_argument("--in-flight", type=int, default=IN_FLIGHT, help="calls at a time for each agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new directory for the histories")
    options = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as temporary_directory, start_services(), launch_redis() as server:
        redis_url, _ = server.wait_until_started()
        for level in options.levels:
            directory = (options.out or Path(temporary_directory)).resolve() / level
            result = asyncio.run(
                run_trial(level, options.operations, directory, redis_url, options.seed, options.in_flight)
            )
            verdict, stale_count = result.verdict, result.as_strong.counts.get("stale-read", 0)
            status = {True: "ok", False: "VIOLATED", None: "UNDECIDED"}[verdict.ok]
            print(f"{level}: {status}, {verdict.operations} operations checked in {result.check_seconds:.1f} s")
            print(f"  checked as strong: {'ok' if result.as_strong.ok else 'fails'}, {stale_count} stale reads")
            print(f"  wrong latents: {result.wrong_latents}; searches served by {dict(result.tiers)}")
            print(f"  Redis faults: {dict(result.redis_faults)}", flush=True)
            for line in [*(anomaly.message for anomaly in verdict.anomalies[:5]), *verdict.undecided]:
                print(f"  {line}")
            passed &= bool(verdict.ok) and not result.wrong_latents and (level != "eventual" or stale_count > 0)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
