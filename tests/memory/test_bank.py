import asyncio
import dataclasses
import json
import shutil
import sqlite3
import time

import numpy as np
import pytest
from fakes import DIMENSIONS, embed_texts, open_bank
from memory_harness import QUERY, SOLVER, MemoryHarness, get_answers, make_trajectory

from latenthive.memory_hierarchy.bank.log import ShardLog
from latenthive.memory_hierarchy.bank.manifest import open_manifest, read_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.memory_hierarchy.bank.shard import Shard
from latenthive.protocols.access import OWNER
from latenthive.protocols.errors import InputError, ServiceError
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.levels import LEVELS
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Turn


def make_numbered_trajectories(count, start=0):
    return [
        make_trajectory(f"answer {n}", f"task {n}", f"word{n % 7} word{n % 5} item{n}")
        for n in range(start, start + count)
    ]


async def test_concurrent_duplicate_writes_are_stored_once(harness):
    async def write_trajectories(writer):
        agent = harness.create_session(f"writer {writer}")
        for trajectory in make_numbered_trajectories(50, 50 * writer):
            first, second = await asyncio.gather(agent.remember([trajectory]), agent.remember([trajectory]))
            assert first == second

    await asyncio.gather(*map(write_trajectories, range(16)))
    await harness.restart_bank()
    assert (await harness.bank.get_stats()).trajectory_count == 800
    assert len({entry.id async for entry in harness.create_session().scan()}) == 800


async def test_repeated_remember_stores_and_embeds_nothing(harness):
    ids = await harness.create_session("first").remember(make_numbered_trajectories(30), "demonstration")
    before, embedded_count = await harness.bank.get_stats(), len(harness.embedder.texts)
    assert await harness.create_session("second").remember(make_numbered_trajectories(30), "demonstration") == ids
    assert (await harness.bank.get_stats(), len(harness.embedder.texts)) == (before, embedded_count)


async def test_fetch_returns_complete_entry_with_provenance(harness):
    agent = harness.create_session("ada", "solver")
    [source] = await agent.remember([make_trajectory("old", "other")], "demonstration")
    trajectory = make_trajectory(
        "né 🌊", "a\0b", success=False, reward=0.25, turns=(Turn("a", "x"), Turn("b", "y", 1, (0,)))
    )
    [id] = await agent.remember([trajectory], sources=[source])
    await harness.restart_bank()
    entry = await agent.fetch(id)
    assert (entry.trajectory, entry.shelf) == (trajectory, "failures")
    provenance = entry.provenance
    assert (provenance.writer, provenance.role, provenance.sources, provenance.origin) == (
        "ada",
        "solver",
        (source,),
        "original",
    )
    assert await agent.fetch_turn(id, 1) == trajectory.turns[1]
    assert await agent.fetch("not an id") is None
    with pytest.raises(InputError, match="2 turns"):
        await agent.fetch_turn(id, 2)


async def test_retrieve_returns_newest_entry_per_task_and_honors_exclude_task(harness):
    agent, top_5_query = harness.create_session(), Query(QUERY.text, k=5)
    await agent.remember(
        [make_trajectory("near", "other", "capital of mu"), make_trajectory("A"), make_trajectory("B")]
    )
    assert get_answers(await agent.retrieve(top_5_query)) == ["B", "near"]
    assert get_answers(await agent.retrieve(Query(QUERY.text, exclude_task="atlantis"))) == ["near"]
    await harness.restart_bank()
    assert get_answers(await harness.create_session().retrieve(top_5_query)) == ["B", "near"]
    assert sorted([entry.trajectory.answer async for entry in agent.scan(newest=True)]) == ["B", "near"]


@pytest.mark.parametrize("shards", [1, 2, 5])
async def test_search_matches_brute_force_for_any_shard_count_with_ties(tmp_path, shards):
    trajectories = make_numbered_trajectories(120) + [
        make_trajectory(f"twin {n}", f"twin {n}", "word1 word2") for n in range(40)
    ]
    async with MemoryHarness(tmp_path, shards=shards) as harness:
        agent = harness.create_session()
        ids = await agent.remember(trajectories)
        vectors = embed_texts([trajectory.task for trajectory in trajectories]).astype(np.float64)
        queries = [Query(text, k, "twin 3") for text in ("word1 word2", "word3", "item9") for k in (1, 7, 500)]
        for query, retrieval in zip(queries, await asyncio.gather(*map(agent.retrieve, queries)), strict=True):
            scores = (vectors @ embed_texts([query.text])[0]).round(6)
            expected_ranking = sorted(
                (-s, id)
                for s, id, trajectory in zip(scores, ids, trajectories, strict=True)
                if trajectory.task_id != "twin 3"
            )
            assert [(-hit.score, hit.entry.id) for hit in retrieval.hits] == expected_ranking[: query.k]


async def test_forget_is_permanent_and_erases_entry_from_disk(redis_harness):
    harness = redis_harness
    writer, reader = harness.create_session("writer"), harness.create_session("reader", drop_invalidations=True)
    [secret_id] = await writer.remember([make_trajectory("poseidonis-secret")])
    secret_latents = (await reader.recall(QUERY, SOLVER)).latents
    assert await writer.forget(secret_id) == 1
    assert not any(b"poseidonis" in path.read_bytes() for path in (harness.directory / "bank").rglob("log.sqlite*"))
    assert not [key async for key in harness.create_memory().redis.client.scan_iter("latenthive:*")]

    await writer.remember([make_trajectory("poseidonis-secret"), make_trajectory("other", "mu", "capital of mu")])
    await harness.restart_bank()
    await writer.remember([make_trajectory("poseidonis-secret")])
    for agent in (reader, harness.create_session("new")):
        assert await agent.fetch(secret_id) is None
        for level in LEVELS:
            recall = await agent.recall(QUERY, SOLVER, level)
            assert get_answers(recall) == ["other"] and recall.latents != secret_latents
    assert await writer.forget(secret_id) == await writer.forget("0" * 32) == 0
    assert not harness.find_anomalies()


async def test_forget_cascades_to_reflections_but_not_to_citing_trajectories(tmp_path):
    async with MemoryHarness(tmp_path, shards=4) as harness:
        agent = harness.create_session()
        chain_ids = await agent.remember([make_trajectory("root")])
        for step in range(8):
            chain_ids.append(await agent.note(f"lesson {step}", "text", sources=chain_ids[-1:]))
        [citing_id] = await agent.remember([make_trajectory("own work", "mu")], sources=chain_ids[:1])
        assert await agent.forget(chain_ids[0]) == 9
        late_note_id = await agent.note("late lesson", "text", sources=chain_ids[-1:])
        await agent.note("later still", "text", sources=[late_note_id])
        assert [entry.id async for entry in agent.scan()] == [citing_id]


async def test_expiry_removes_entry_and_its_reflections_from_every_tier(harness, monkeypatch):
    agent, now = harness.create_session(drop_invalidations=True), time.time()
    await agent.remember([make_trajectory("lasting")])
    [expiring_id] = await agent.remember([make_trajectory("brief")], expires=now + 100)
    note = await agent.note("lesson", "text", sources=[expiring_id])
    recall = await agent.recall(QUERY, SOLVER)
    assert get_answers(recall) == ["brief"]
    monkeypatch.setattr(time, "time", lambda: now + 101)
    assert get_answers(await agent.recall(QUERY, SOLVER, "eventual")) == ["lasting"]
    assert get_answers(await agent.compose(recall.retrieval, QUERY, SOLVER)) == []
    await agent.remember([make_trajectory("brief")], expires=now + 100)
    assert await agent.fetch(expiring_id) is await agent.fetch(note) is None
    await agent.remember([make_trajectory("brief")])
    assert get_answers(await agent.retrieve(QUERY)) == ["brief"]


async def test_capacity_evicts_oldest_entries_per_shelf(tmp_path):
    async with MemoryHarness(tmp_path, shards=1, capacity=5) as harness:
        agent = harness.create_session()
        await agent.remember([make_trajectory("failed", success=False)])
        ids = await agent.remember(make_numbered_trajectories(12))
        assert [entry.id async for entry in agent.scan("successes")] == ids[-5:]
        assert set((await agent.retrieve(Query("word1", k=50))).ids) == set(ids[-5:])
        assert (await harness.bank.get_stats("default")).shelves == {"successes": 5, "failures": 1}


async def test_store_imports_exported_entries_unchanged(harness, tmp_path):
    agent = harness.create_session()
    ids = await agent.remember([*make_numbered_trajectories(1100), make_trajectory("A"), make_trajectory("B")])
    await agent.note("lesson", "text", sources=ids[:1])
    exported_entries = [entry async for entry in agent.scan()]
    async with MemoryHarness(tmp_path / "other", shards=3) as target_harness:
        owner = target_harness.create_memory().session(OWNER)
        assert await owner.store(exported_entries) == 1103
        assert {entry async for entry in owner.scan()} == set(exported_entries)
        assert get_answers(await owner.retrieve(QUERY)) == ["B"]
        with pytest.raises(InputError, match="not an id"):
            await owner.store([dataclasses.replace(exported_entries[0], id="x" * 32)])


@pytest.mark.parametrize("damage", ["none", "garbage", "from the future"])
async def test_restart_replays_only_log_tail_unless_snapshot_is_invalid(tmp_path, monkeypatch, damage):
    async with MemoryHarness(tmp_path, shards=1) as harness:
        agent, shard = harness.create_session(), tmp_path / "bank" / "shard-0"
        ids = await agent.remember([*make_numbered_trajectories(200), make_trajectory("A")])
        await harness.bank.shards[0].save_snapshots()
        await agent.remember([make_trajectory("B")])
        await agent.forget(ids[0])
        before = (await agent.retrieve(Query(QUERY.text, k=300))).hits
        [snapshot] = (shard / "index").iterdir()
        if damage == "from the future":
            harness.bank.shards[0].searcher.get_index(1).save(snapshot, 10**6)
        snapshot_bytes = b"garbage" if damage == "garbage" else snapshot.read_bytes()
        await harness.restart_bank()
        snapshot.write_bytes(snapshot_bytes)

        replay_start_seqs, replay = [], ShardLog.iter_filled_slots
        monkeypatch.setattr(
            ShardLog,
            "iter_filled_slots",
            lambda log, part, seq: replay_start_seqs.append(seq) or replay(log, part, seq),
        )
        assert (await harness.create_session().retrieve(Query(QUERY.text, k=300))).hits == before
        assert (min(replay_start_seqs) > 200) == (damage == "none")


async def test_bank_rejects_other_embedder_second_owner_and_missing_or_foreign_files(tmp_path, monkeypatch):
    monkeypatch.setattr("latenthive.memory_hierarchy.bank.database._OWNER_LOCK_TIMEOUT_SECONDS", 0)
    directory, settings = tmp_path / "bank", BankSettings()
    bank = open_bank(directory)
    await bank.grant("everyone")
    manifest = read_manifest(directory)
    with pytest.raises(ServiceError, match="Another process"):
        Shard(directory, 0, manifest, settings)
    with pytest.raises(InputError, match=r"shape \[n, 64\]"):
        await bank.search([QUERY], np.ones((1, 8)))
    await bank.close()

    assert open_manifest(directory, "fake", DIMENSIONS, BankSettings(shards=7)) == manifest
    for embedder in [("other", DIMENSIONS), ("fake", 8)]:
        with pytest.raises(InputError, match="embedded by fake"):
            open_manifest(directory, *embedder, settings)
    with pytest.raises(InputError, match="embedded by fake"):
        Shard(directory, 0, dataclasses.replace(manifest, embedder="other"), settings)

    shutil.rmtree(directory / "shard-1")
    with pytest.raises(ServiceError, match="shard-1 is missing"):
        Shard(directory, 1, manifest, settings)
    shutil.copytree(directory / "shard-0", directory / "shard-1")
    with pytest.raises(InputError, match="not shard 1"):
        Shard(directory, 1, manifest, settings)

    (directory / "manifest.json").unlink()
    with pytest.raises(ServiceError, match=r"no manifest\.json"):
        open_manifest(directory, "fake", DIMENSIONS, settings)
    (directory / "manifest.json").write_text(json.dumps(dataclasses.asdict(manifest) | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        read_manifest(directory)
    connection = sqlite3.connect(directory / "shard-0" / "log.sqlite")
    connection.execute("PRAGMA user_version=99")
    connection.close()
    with pytest.raises(InputError, match="format 99"):
        Shard(directory, 0, manifest, settings)


async def test_write_on_full_disk_fails_atomically(tmp_path):
    async with MemoryHarness(tmp_path, shards=1) as harness:
        agent, sql = harness.create_session(), harness.bank.shards[0].log.database.connection
        await agent.remember([make_trajectory("A")])
        sql.execute("PRAGMA max_page_count=1")  # Caps the database at its current page count.
        with pytest.raises(ServiceError, match=r"disk is full.*Free space"):
            await agent.remember(
                [make_trajectory("B"), make_trajectory("F", success=False), *make_numbered_trajectories(500)]
            )
        assert get_answers(await agent.retrieve(Query(QUERY.text, k=9))) == ["A"]
        sql.execute("PRAGMA max_page_count=1000000")
        await agent.remember([make_trajectory("B"), make_trajectory("F", success=False)])
        await harness.restart_bank()
        assert get_answers(await agent.retrieve(Query(QUERY.text, k=9))) == ["B"]
        assert (await harness.bank.get_stats()).shelves == {"successes": 2, "failures": 1}


async def test_search_fails_with_closed_shard_and_caches_no_partial_result(redis_harness):
    harness, agent, query = redis_harness, redis_harness.create_session(), Query("word1", k=20)
    await agent.remember(make_numbered_trajectories(20))
    await harness.bank.shards[1].close()
    for level in LEVELS:
        with pytest.raises(ServiceError, match="Shard 1"):
            await agent.retrieve(query, level)
    await harness.restart_bank()
    assert len((await agent.retrieve(query, "eventual")).hits) == 20


async def test_publish_composer_rejects_superseded_learner_and_reused_version(harness):
    old_claim, new_claim = await harness.bank.claim_learner(), await harness.bank.claim_learner()
    for _ in range(2):
        await harness.bank.publish_composer(ComposerVersion(5, "five"), new_claim)
    await harness.restart_bank()
    with pytest.raises(ServiceError, match="superseded"):
        await harness.bank.publish_composer(ComposerVersion(6, "zombie"), old_claim)
    with pytest.raises(InputError, match="higher number"):
        await harness.bank.publish_composer(ComposerVersion(5, "other weights"), new_claim)
    assert await harness.bank.get_composer_version() == ComposerVersion(5, "five")


async def test_concurrent_compare_and_set_succeeds_exactly_once(harness):
    agents = [harness.create_session(f"agent {n}") for n in range(8)]

    async def increment_counter(agent):
        while not await agent.compare_and_set("count", value := await agent.get("count"), (value or 0) + 1):
            pass

    cas_results = await asyncio.gather(*(agent.compare_and_set("owner", None, n) for n, agent in enumerate(agents)))
    assert sum(cas_results) == 1 and await agents[0].get("owner") == cas_results.index(True)
    await asyncio.gather(*map(increment_counter, agents))
    await agents[0].put("plan", {"a": [1], "b": None})
    await harness.restart_bank()
    assert await agents[0].get("count") == 8
    assert await agents[0].compare_and_set("plan", {"b": None, "a": [1]}, None)
    assert not harness.find_anomalies("strong")


async def test_record_put_is_idempotent_across_restart(harness):
    shard, address, first_value, second_value = harness.bank.shards[0], ("default", "", "key"), b"\x01", b"\x02"
    assert await shard.put("first", address, first_value, b"\xc0")
    await shard.put("second", address, second_value, None)
    await harness.restart_bank()
    shard = harness.bank.shards[0]
    assert await shard.put("first", address, first_value, b"\xc0")
    assert await shard.get(address) == second_value


async def test_end_task_deletes_only_its_working_memory(harness):
    agent = harness.create_session()
    for task in ("", "task", "task 2"):
        await agent.put("draft", f"of {task}", task=task)
    assert await agent.end_task("task") == 1
    assert [await agent.get("draft", task=task) for task in ("", "task", "task 2")] == ["of ", None, "of task 2"]


@pytest.mark.parametrize(
    "call",
    [
        lambda agent: agent.remember([make_trajectory("\ud800")]),
        lambda agent: agent.remember([make_trajectory("x" * (17 << 20))]),
        lambda agent: agent.remember([make_trajectory("A")], origin="rumour"),
        lambda agent: agent.remember([make_trajectory("A")], expires=float("nan")),
        lambda agent: agent.remember([make_trajectory("A")], sources=["0" * 32]),
        lambda agent: agent.remember([make_trajectory("A", 7)]),
        lambda agent: agent.note("key", "text", shelf=""),
        lambda agent: agent.retrieve(Query("x", k=1.5)),
        lambda agent: agent.retrieve(Query("\ud800")),
        lambda agent: agent.retrieve(Query("x", k=0)),
        lambda agent: agent.retrieve(Query("x", shelves="successes")),
        lambda agent: agent.retrieve(QUERY, "linear"),
        lambda agent: agent.put("key", {1: 2}),
        lambda agent: agent.put("key", object()),
        lambda agent: agent.put("", 1),
        lambda agent: agent.end_task(""),
        lambda agent: agent.publish("name", 1, to=["critic"]),
    ],
)
async def test_invalid_input_raises_input_error_and_leaves_bank_unchanged(harness, call):
    before = await harness.bank.get_stats()
    with pytest.raises(InputError):
        await call(harness.create_session())
    assert await harness.bank.get_stats() == before
