"""Rewrites, alternative spellings of a task, and the removal of entries from the bank."""

import asyncio
import dataclasses
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest
from memory_harness import QUERY, SOLVER, MemoryHarness, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.actors.tasks.base import task_id
from latenthive.memory_hierarchy.bank import admin
from latenthive.memory_hierarchy.designs.base import DesignContext, MemoryRequest
from latenthive.memory_hierarchy.designs.registry import make_design
from latenthive.memory_hierarchy.designs.settings import MemorySettings
from latenthive.protocols import codec
from latenthive.protocols.access import OWNER, Principal
from latenthive.protocols.errors import InputError, ServiceError
from latenthive.protocols.latents import ComposerInput, Draft, Latents, Span
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Role, Trajectory, Turn


def make_fact(question, answer):
    return Trajectory(task_id(question), question, answer)


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "calls", [["A", "B", "A"], ["ABA"], ["A", "BA"], ["AB", "AB", "BA"], ["A", "B", "A", "B", "A"]]
)
async def test_last_write_of_a_task_wins(harness, calls):
    agent = harness.create_session()
    for call in calls:
        ids = await agent.remember([make_trajectory(answer) for answer in call])
        retrieval = await agent.retrieve(QUERY)
        assert (get_answers(retrieval), retrieval.ids) == ([call[-1]], (ids[-1],))
    entry_count = (await harness.bank.get_stats()).entry_count
    assert await agent.remember([make_trajectory("A")]) == ids[-1:]
    assert (await harness.bank.get_stats()).entry_count == entry_count
    assert not harness.find_anomalies()


@pytest.mark.parametrize("options", [{"write_id": "first"}, {"on_repeat": "skip"}])
async def test_retry_or_resumed_seeding_does_not_overwrite_newer_entry(harness, options):
    agent = harness.create_session()
    ids = await agent.remember([make_trajectory("A")], **options)
    await agent.remember([make_trajectory("B")])
    assert await agent.remember([make_trajectory("A")], **options) == ids
    assert get_answers(await agent.retrieve(QUERY)) == ["B"]


async def test_remember_rejects_forgotten_content_unless_on_repeat_is_restore(harness):
    agent = harness.create_session()
    await agent.forget(*await agent.remember([make_trajectory("A")]))
    assert await agent.remember([make_trajectory("A")]) == [""]
    assert not (await agent.retrieve(QUERY)).hits
    ids = await agent.remember([make_trajectory("A")], on_repeat="restore")
    assert (
        list((await agent.retrieve(QUERY)).ids)
        == ids
        == await agent.remember([make_trajectory("A")], on_repeat="restore")
    )


async def test_forgetting_the_newest_entry_exposes_no_older_one(harness):
    agent = harness.create_session()
    await agent.remember(
        [make_trajectory("oldest"), make_trajectory("failed", success=False), make_trajectory("other", "other task")]
    )
    middle_id, _, newest_id = await agent.remember(
        [make_trajectory("middle"), make_trajectory("later"), make_trajectory("newest")]
    )
    assert await agent.forget(middle_id) == 1
    assert sorted(get_answers(await agent.retrieve(Query(QUERY.text, 5)))) == ["newest", "other"]
    assert await agent.forget(newest_id) == 4
    assert [entry.trajectory.answer async for entry in agent.scan()] == ["other"]
    assert get_answers(await agent.retrieve(Query(QUERY.text, 5, shelves=("successes", "failures")))) == ["other"]
    assert not harness.find_anomalies()


async def test_forgetting_a_demonstration_removes_the_team_run_that_repeats_it(harness):
    agent = harness.create_session()
    (id,) = await agent.remember([make_trajectory("hunter2")], "demonstration")
    await agent.remember([make_trajectory("hunter2", turns=(Turn("solver", "hunter2"),))])
    assert await agent.forget(id) == 2
    assert b"hunter2" not in read_all_bytes(harness.directory)


@pytest.mark.parametrize("design", ["text", "latent", "voyager", "generative", "gmemory"])
async def test_task_never_recalls_another_spelling_of_itself(harness, design):
    async def generate_reply(messages, max_new_tokens):
        return "A general lesson."

    agent, settings = harness.create_session(), MemorySettings(design=design, k=1)
    context, memory = DesignContext(agent, settings, generate_reply), make_design(settings)
    await agent.remember([make_fact("The printer is offline", "amber fox")])
    await memory.write(context, make_fact("The printer is jammed", "quiet river"), ())
    question = "the printer is jammed."
    remembered = await memory.read(context, MemoryRequest(task_id(question), question, SOLVER))
    assert [hit.entry.key for hit in remembered.retrieval.hits] == ["The printer is offline"]
    assert not harness.find_anomalies()


def test_answering_role_recalls_the_graded_answer_of_a_corrected_run():
    turns = (Turn("assistant", "wrong"), Turn("critic", "No."), Turn("user_proxy", "right"))
    successful_trajectory, assistant = make_trajectory("right", turns=turns), Role("assistant", "answers")
    assert successful_trajectory.get_reply(assistant) == "right"
    assert successful_trajectory.get_reply(Role("critic", "reviews", answers=False)) == "No."
    assert dataclasses.replace(successful_trajectory, success=False).get_reply(assistant) == "wrong"


def test_latents_wire_format_round_trips_every_field():
    draft = Draft("a", (3,), (-0.5,), (0,), True)
    latents = Latents(b"data", 1, "assistant", ComposerInput((1, 2), (Span(0, 1, 0.5, False, 0.25),), 1, draft))
    for record in (latents, draft, latents.composer_input, *latents.composer_input.replies):
        assert all(getattr(record, field.name) != field.default for field in dataclasses.fields(record))
    assert msgspec.msgpack.decode(codec.pack_cached_value(latents), type=Latents) == latents


async def test_eviction_removes_replaced_entries_first_and_demonstrations_last(tmp_path):
    async with MemoryHarness(tmp_path, shards=1, capacity=6) as harness:
        agent = harness.create_session()
        await agent.remember([make_trajectory("gold", f"gold {n}") for n in range(2)], "demonstration")
        await agent.remember([make_trajectory("team", "gold 0"), make_trajectory("fact", "fact")])
        for revision in range(8):
            await agent.remember([make_trajectory(f"revision {revision}")])
        current_answers = sorted([entry.trajectory.answer async for entry in agent.scan(newest=True)])
        assert current_answers == ["fact", "gold", "revision 7", "team"]
        await agent.remember([make_trajectory("served", f"served {n}") for n in range(9)])
        assert sorted([entry.trajectory.answer async for entry in agent.scan()]) == ["gold", *["served"] * 4, "team"]
        assert (await harness.bank.get_stats()).evicted_count == 15


async def test_expired_entry_is_erased_without_a_read_and_cannot_be_cited(harness, tmp_path):
    agent = harness.create_session()
    (id,) = await agent.remember([make_trajectory("hunter2")], expires=time.time() + 0.2)
    time.sleep(0.25)  # Blocks the shards, so that the backup finds the entry in their logs.
    admin.backup(harness.directory / "bank", tmp_path / "backup")
    assert b"hunter2" in read_all_bytes(harness.directory / "bank")
    assert b"hunter2" not in read_all_bytes(tmp_path / "backup")
    await async_wait_until(lambda: b"hunter2" not in read_all_bytes(harness.directory / "bank"))
    with pytest.raises(InputError, match="has expired"):
        await agent.note("a note", "on hunter2", sources=[id])


async def test_artifact_published_while_redis_is_down_is_never_stale(redis_harness):
    publisher, reader = redis_harness.create_session(), redis_harness.create_session("bob")
    await publisher.publish("price", "v1")
    assert await reader.reuse("price") == "v1"
    publisher.memory.redis.is_available = False
    await publisher.publish("price", "v2")
    publisher.memory.redis.is_available = True
    assert (await publisher.reuse("price"), await reader.reuse("price")) == ("v2", None)


async def test_grant_neither_reads_nor_sends_the_other_grants(harness):
    statements, agent = [], harness.create_session(namespace="space 29")
    await asyncio.gather(*(harness.bank.grant(f"agent:{n}", "bulk") for n in range(50)))
    await agent.memory.view.request_sync()
    harness.bank.shards[0].log.database.connection.set_trace_callback(statements.append)
    for number in range(30):
        await harness.bank.grant("agent:ada", f"space {number}")
        await agent.memory.view.request_sync()
    assert not (await agent.retrieve(QUERY)).hits
    assert statements and not [statement for statement in statements if "FROM grants" in statement]


async def test_tenants_share_no_embedding_search_or_latents(redis_harness):
    memory = redis_harness.create_memory()
    await memory.session(OWNER).remember([make_trajectory("A", task="stored")])
    recalls = [await memory.session(Principal("key", tenant=name)).recall(QUERY, SOLVER) for name in "aba"]
    tiers = [(recall.retrieval.tier, recall.tier) for recall in recalls]
    assert tiers == [("bank", "composer"), ("bank", "composer"), ("local", "local")]
    assert redis_harness.embedder.texts.count(QUERY.text) == 2
    assert [request.cache_salt for request, _ in redis_harness.composer.calls] == ["a", "b"]


async def test_corrupt_entry_error_includes_id_and_entry_can_be_forgotten(harness):
    agent = harness.create_session()
    (id,) = await agent.remember([make_trajectory("A")])
    path = harness.directory / "bank" / f"shard-{codec.get_shard_index(id, 2)}" / "log.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE entries SET body = substr(body, 1, 50)")
    with pytest.raises(ServiceError, match=f"Entry {id} in .*log.sqlite is damaged"):
        list(admin.export_bank(harness.directory / "bank"))
    with pytest.raises(ServiceError, match=f"entry {id} is damaged"):
        await agent.retrieve(QUERY)
    assert await agent.forget(id) == 1
    assert not (await agent.retrieve(QUERY)).hits
