import asyncio
import shutil
import signal

import numpy as np
import pytest
from fakes import COMPOSER, make_fake_latents
from memory_harness import CRITIC, QUERY, SOLVER, FillBarrier, MemoryHarness, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.memory_hierarchy.cache.faults import flush_redis, roll_back_redis, save_redis
from latenthive.protocols.access import Principal
from latenthive.protocols.errors import ServiceError
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.reads import Hit, Query, Retrieval
from latenthive.protocols.trajectories import Role, Turn

ADA = Principal("ada")


def compute_expected_latents(recall, role, query=QUERY):
    return make_fake_latents(recall.retrieval.build_composer_request(query.text, role), recall.composer)


async def test_each_tier_returns_same_recall_and_reports_its_tier(redis_harness):
    first, second = redis_harness.create_session(), redis_harness.create_session()
    await first.remember([make_trajectory("A", turns=(Turn("critic", "mine"),))])
    recalls = [await agent.recall(QUERY, SOLVER) for agent in (first, first, second, second)]
    tiers = [(recall.retrieval.tier, recall.tier) for recall in recalls]
    assert tiers == [("bank", "composer"), ("local", "local"), ("redis", "redis"), ("local", "local")]
    assert len({(recall.retrieval.hits, recall.latents, recall.version) for recall in recalls}) == 1
    await second.recall(QUERY, CRITIC)
    assert [request.sources[0].reply for request, _ in redis_harness.composer.calls] == ["A", "mine"]


async def test_write_outside_top_k_causes_no_search_or_composer_call(harness):
    memory = harness.create_memory()
    agent = memory.session(ADA)
    await agent.remember([make_trajectory("A")])
    before = await agent.recall(QUERY, SOLVER)
    await agent.remember([make_trajectory("far", "mu", "rivers of mu"), make_trajectory("other shelf", success=False)])
    after = await agent.recall(QUERY, SOLVER)
    assert (after.retrieval.tier, after.tier, memory.get_stats().revalidations) == ("local", "local", 1)
    assert after.version == (await harness.bank.get_stats()).version != before.version

    await agent.remember([make_trajectory("far", f"bulk {n}", f"rivers {n}") for n in range(5000)])
    recall_after_tail_overflow = await agent.recall(QUERY, SOLVER)
    assert (recall_after_tail_overflow.retrieval.tier, recall_after_tail_overflow.tier) == ("bank", "local")


async def test_latent_cache_key_covers_every_composer_input(redis_harness):
    harness, agent, other_query = redis_harness, redis_harness.create_session(), Query("capital of mu")
    await agent.remember([make_trajectory("A"), make_trajectory("M", "mu", other_query.text)])
    recalls = []
    for number, weights in enumerate(["first", "second", "first"], 1):
        await harness.bank.publish_composer(ComposerVersion(number, weights))
        for role in (SOLVER, Role("solver", "another profile")):
            direct_recall = await agent.recall(QUERY, role)
            cross_query_recall = await agent.compose(await agent.retrieve(other_query), QUERY, role)
            recalls += [direct_recall, cross_query_recall]
            assert (direct_recall.latents, cross_query_recall.latents) == (
                compute_expected_latents(direct_recall, role),
                compute_expected_latents(cross_query_recall, role),
            )
    assert len({recall.latents for recall in recalls}) == len(harness.composer.calls) == 8
    reused_number_recall = await harness.create_session().recall(
        QUERY, SOLVER, composer=ComposerVersion(1, "new weights")
    )
    assert reused_number_recall.latents == compute_expected_latents(reused_number_recall, SOLVER)


async def test_concurrent_recalls_share_one_composer_call_and_block_no_other_read(redis_harness):
    harness = redis_harness
    await harness.create_session().remember([make_trajectory("A")])
    memories = [harness.create_memory() for _ in range(4)]
    harness.composer.unblocked.clear()
    recall_tasks = [asyncio.create_task(memory.session(ADA).recall(QUERY, SOLVER)) for memory in memories * 16]
    await async_wait_until(lambda: harness.composer.calls)
    assert get_answers(await memories[0].session(ADA).retrieve(Query("capital"))) == ["A"]
    recall_tasks.pop(0).cancel()
    harness.composer.unblocked.set()
    assert len({recall.latents for recall in await asyncio.gather(*recall_tasks)}) == len(harness.composer.calls) == 1


async def test_blocked_fill_delays_other_processes_only_until_lease_expiry(redis_harness):
    blocked_memory = redis_harness.create_memory(cache={"fill_lease_seconds": 0.05})
    agent = blocked_memory.session(ADA)
    await agent.retrieve(QUERY)
    barrier = FillBarrier(blocked_memory)
    blocked_recall = asyncio.create_task(agent.recall(QUERY, SOLVER))
    await async_wait_until(lambda: barrier.blocked_count)
    assert (await redis_harness.create_session().recall(QUERY, SOLVER)).tier == "composer"
    barrier.release()
    await blocked_recall


async def test_concurrent_redis_hits_share_one_mget_and_get_their_own_values(redis_harness):
    writer, reader = redis_harness.create_session(), redis_harness.create_session()
    queries, client = [Query(f"subject {number}") for number in range(8)], reader.memory.redis.client
    await writer.remember([make_trajectory(query.text, query.text, query.text) for query in queries])
    for query in queries[::2]:
        await writer.retrieve(query)
    await client.config_resetstat()
    retrievals = await asyncio.gather(*map(reader.retrieve, queries))
    assert [get_answers(retrieval) for retrieval in retrievals] == [[query.text] for query in queries]
    assert [retrieval.tier for retrieval in retrievals] == ["redis", "bank"] * 4
    assert (await client.info("commandstats"))["cmdstat_mget"]["calls"] == 1


async def test_every_redis_key_expires_and_is_purged_with_any_source(redis_harness):
    agent = redis_harness.create_session()
    client = agent.memory.redis.client
    await agent.remember([make_trajectory("A", f"task {number}") for number in range(3)])
    recall = await agent.recall(Query(QUERY.text, k=3), SOLVER)
    keys = await client.keys()
    assert len(keys) >= 5 and all([await client.pttl(key) > 0 for key in keys])
    await agent.forget(recall.retrieval.ids[-1])
    assert {key.split(b":")[2] for key in await client.keys()} == {b"from"}


async def test_artifact_round_trips_numpy_score_and_integer_answer(redis_harness):
    publisher, reader = redis_harness.create_session(), redis_harness.create_session("bob")
    await publisher.remember([make_trajectory(42)])
    retrieval = await publisher.retrieve(QUERY)
    hits = (Hit(retrieval.hits[0].entry, np.float64(0.5)),)
    await publisher.publish("reranked", Retrieval(hits, retrieval.version))
    assert (await reader.reuse("reranked")).hits == hits


async def test_composer_error_is_raised_and_not_cached(redis_harness):
    harness, composer = redis_harness, redis_harness.composer

    async def raise_service_error(request, version):
        raise ServiceError("The composer is lost.")

    harness.composer = raise_service_error
    with pytest.raises(ServiceError, match="composer is lost"):
        await harness.create_session(cache={"fill_lease_seconds": 600}).recall(QUERY, SOLVER)
    harness.composer = composer
    recall = await asyncio.wait_for(harness.create_session().recall(QUERY, SOLVER), 30)
    assert (recall.tier, recall.composer) == ("composer", COMPOSER)


async def test_forget_applies_to_pending_fill(redis_harness):
    harness = redis_harness
    writer = redis_harness.create_session()
    reader = redis_harness.create_session(drop_invalidations=True, level="eventual")
    secret_id, _ = await writer.remember([make_trajectory("secret"), make_trajectory("public", "mu", "capital of mu")])
    harness.composer.unblocked.clear()
    pending_recall = asyncio.create_task(reader.recall(QUERY, SOLVER))
    await async_wait_until(lambda: harness.composer.calls)
    await writer.forget(secret_id)
    harness.composer.unblocked.set()
    recall = await pending_recall
    assert get_answers(recall) == ["public"] and recall.latents == compute_expected_latents(recall, SOLVER)


async def test_forget_returns_on_acknowledgement_before_lease_expiry(tmp_path, redis_server):
    async with MemoryHarness(tmp_path, redis_server.url, lease_seconds=600) as harness:
        memory, writer = harness.create_memory(level="eventual"), harness.create_session()
        [id] = await writer.remember([make_trajectory("A")])
        await memory.wait_until_ready()
        await memory.session(ADA).retrieve(QUERY)
        await asyncio.wait_for(writer.forget(id), 30)
        assert get_answers(await memory.session(ADA).retrieve(QUERY)) == []


@pytest.mark.parametrize("fault", ["flush", "rollback", "restart", "garbage", "full"])
async def test_redis_fault_causes_no_incorrect_read(redis_harness, redis_server, fault):
    harness, url = redis_harness, redis_server.url
    writer, reader = harness.create_session("writer"), harness.create_session("reader", cache={"local_megabytes": 0})
    _, forgotten_id = await writer.remember([make_trajectory("A"), make_trajectory("secret", "mu", "capital of mu")])
    queries, client = [QUERY, Query("capital of mu")], harness.create_memory().redis.client
    for query in queries:
        await reader.recall(query, SOLVER)
    redis_snapshot = await save_redis(url)
    await writer.remember([make_trajectory("B")])
    await writer.forget(forgotten_id)
    await reader.recall(QUERY, SOLVER)
    if fault == "flush":
        await flush_redis(url)
    elif fault == "rollback":
        await roll_back_redis(url, redis_snapshot)
        assert (await save_redis(url)).keys() == redis_snapshot.keys()
    elif fault == "restart":
        redis_server.stop()
        redis_server.start()
    elif fault == "garbage":
        await client.mset(dict.fromkeys(await save_redis(url), b"\xc1" * 40))
    else:
        await client.config_set("maxmemory", 1)
    for agent in (reader, harness.create_session("newcomer")):
        assert "secret" not in get_answers(await agent.recall(queries[1], SOLVER, "eventual"))
        recall = await agent.recall(QUERY, SOLVER)
        assert get_answers(recall) == ["B"] and recall.latents == compute_expected_latents(recall, SOLVER)
    assert not harness.find_anomalies()


async def test_stalled_redis_times_out_once_and_is_used_after_recovery(redis_harness, redis_server):
    memory = redis_harness.create_memory(cache={"redis_timeout_seconds": 0.2})
    agent = memory.session(ADA)
    await agent.remember([make_trajectory("A")])
    redis_server.process.send_signal(signal.SIGSTOP)
    for number in range(30):
        assert get_answers(await agent.recall(Query(f"capital {number}"), SOLVER)) == ["A"]
    assert memory.get_stats().redis_failures == 1
    redis_server.process.send_signal(signal.SIGCONT)
    await async_wait_until(lambda: memory.redis.is_available)
    await agent.recall(QUERY, SOLVER)
    assert (await redis_harness.create_session().recall(QUERY, SOLVER)).tier == "redis"


async def test_diverged_bank_copies_are_isolated_in_shared_redis(tmp_path, redis_server):
    async with MemoryHarness(tmp_path / "original") as harness:
        await harness.create_session().remember([make_trajectory("A")])
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    async with (
        MemoryHarness(tmp_path / "original", redis_server.url) as original_harness,
        MemoryHarness(tmp_path / "copy", redis_server.url) as copy_harness,
    ):
        await original_harness.create_session().remember([make_trajectory("one")])
        await copy_harness.create_session().remember([make_trajectory("two")])
        assert (await original_harness.bank.get_stats()).version == (await copy_harness.bank.get_stats()).version
        assert [
            get_answers(await harness.create_session().recall(QUERY, SOLVER))
            for harness in (original_harness, copy_harness)
        ] == [["one"], ["two"]]


async def test_local_cache_respects_capacity_and_evicts_least_recently_used(harness):
    memory = harness.create_memory(cache={"local_megabytes": 0.03})
    agent = memory.session(ADA)
    await agent.remember([make_trajectory("A")])
    await agent.recall(QUERY, SOLVER)
    for number in range(60):
        await agent.recall(Query(f"question {number}"), SOLVER)
        assert (await agent.recall(QUERY, SOLVER)).tier == "local"
        assert 0 < memory.get_stats().local_bytes <= 0.03 * 2**20
    assert (await agent.recall(Query("question 0"), SOLVER)).tier == "composer"
