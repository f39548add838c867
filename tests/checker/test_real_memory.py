"""Checks histories recorded by the real bank and read path, starting from a non-empty bank."""

import asyncio
import contextlib
import random
import zlib

import numpy as np
import pytest

from latenthive.memory_hierarchy.bank.client import Bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.memory_hierarchy.io.history_files import Recorder, merge
from latenthive.memory_hierarchy.memory import Memory
from latenthive.protocols.access import EVERYONE, OWNER, Principal
from latenthive.protocols.checker import check, staleness
from latenthive.protocols.errors import AccessError
from latenthive.protocols.levels import ConsistencySettings
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Trajectory


async def embed_texts(texts):
    vectors = np.stack([np.random.default_rng(zlib.crc32(text.encode())).normal(size=8) for text in texts])
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


async def run_random_operation(rng, session, peers, bank, ids):
    task, random_value = f"task {rng.randrange(12)}", rng.random()
    if random_value < 0.12 or not ids:
        trajectory = Trajectory(task, task, f"answer {rng.randrange(6)}", success=rng.random() < 0.8)
        ids += filter(None, await session.remember([trajectory]))  # A forgotten trajectory is rejected, with id "".
    elif random_value < 0.15:
        ids.append(await session.note(task, f"lesson {rng.randrange(4)}", sources=[rng.choice(ids)]))
    elif random_value < 0.16:
        await session.forget(rng.choice(ids))
    elif random_value < 0.22:
        rng.choice(peers).observe(session.token)
    elif random_value < 0.26:
        count = await session.get("count")
        await session.compare_and_set("count", count, (count or 0) + 1)
    elif random_value < 0.263 and not session.principal.owner:
        await bank.revoke(EVERYONE)
        await bank.grant(EVERYONE)
    else:
        shelves = rng.choice([("successes",), ("successes",), ("failures", "notes")])
        await session.retrieve(Query(task, rng.choice([1, 3]), rng.choice(["", task]), shelves=shelves))


async def record_history(directory, level, seed=0, step_count=60):
    settings = BankSettings(lease_seconds=0.02)
    manifest = open_manifest(directory / "bank", "random", 8, settings)
    bank = Bank([Shard(directory / "bank", index, manifest, settings) for index in range(manifest.shards)])
    consistency = ConsistencySettings(level=level, max_versions=4)
    rng, ids, recorder = random.Random(seed), [], Recorder(directory / "parts")
    memories = [
        Memory(bank, embed_texts, consistency=consistency, recorder=memory_recorder)
        for memory_recorder in (None, recorder, recorder)
    ]
    await bank.grant(EVERYONE)
    owner = memories[0].session(OWNER)
    for _ in range(100):
        await run_random_operation(rng, owner, [owner], bank, ids)
    await bank.begin_history(recorder)
    sessions = [memories[1 + number % 2].session(Principal(f"agent {number}")) for number in range(8)]

    async def run_session(session):
        for _ in range(step_count):
            await asyncio.sleep(0)
            with contextlib.suppress(AccessError):
                await run_random_operation(rng, session, sessions, bank, ids)

    await asyncio.gather(*map(run_session, sessions))
    for resource in (*memories, bank):
        await resource.close()
    recorder.close()
    return merge(directory / "parts", directory / "history.jsonl")


@pytest.mark.parametrize("level", ["strong", "bounded", "causal", "eventual"])
async def test_recorded_history_satisfies_its_level_and_is_stale_unless_strong(tmp_path, level):
    events = await record_history(tmp_path, level)
    assert check(events).anomalies == ()
    assert check(events, level).ok is True
    assert check(events, "strong").ok is (level == "strong")
    assert any(row.stale for row in staleness(events)) is (level != "strong")
