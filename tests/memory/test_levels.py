import asyncio
import pickle

import pytest
from fakes import COMPOSER, make_fake_latents
from memory_harness import QUERY, SOLVER, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.memory_hierarchy.cache.faults import FaultInjector
from latenthive.memory_hierarchy.cache.settings import FaultSettings
from latenthive.protocols.access import Principal
from latenthive.protocols.errors import ServiceError
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.versions import CausalToken, Version


async def create_stale_reader(harness, **consistency):
    """Returns a writer that wrote A then B, and a reader that cached A and received no invalidation for B."""
    writer = harness.create_session("writer")
    reader = harness.create_session("reader", drop_invalidations=True, **consistency)
    await writer.remember([make_trajectory("A")])
    assert get_answers(await reader.retrieve(QUERY)) == ["A"]
    await writer.remember([make_trajectory("B")])
    return writer, reader


async def test_level_defaults_to_strong_and_can_be_overridden_per_read(harness):
    _, reader = await create_stale_reader(harness, converge_seconds=600)
    stale_retrieval = await reader.retrieve(QUERY, "eventual")
    fresh_retrieval = await reader.retrieve(QUERY)
    assert (get_answers(stale_retrieval), stale_retrieval.tier, get_answers(fresh_retrieval), fresh_retrieval.tier) == (
        ["A"],
        "local",
        ["B"],
        "bank",
    )
    assert fresh_retrieval.version.covers(stale_retrieval.version) and not stale_retrieval.version.covers(
        fresh_retrieval.version
    )
    assert not harness.find_anomalies() and harness.find_anomalies("strong") == {"stale-read"}


async def test_strong_read_does_not_join_in_flight_sync(harness, monkeypatch):
    writer, memory = harness.create_session("writer"), harness.create_memory(drop_invalidations=True)
    reader = memory.session(Principal("reader"))
    await writer.remember([make_trajectory("A")])
    await reader.retrieve(QUERY)
    reply_ready, release_reply, sync = asyncio.Event(), asyncio.Event(), harness.bank.sync_changes

    async def delay_sync_reply(*arguments):
        monkeypatch.undo()
        updates = await sync(*arguments)
        reply_ready.set()
        await release_reply.wait()
        return updates

    monkeypatch.setattr(harness.bank, "sync_changes", delay_sync_reply)
    early_read = asyncio.create_task(reader.retrieve(QUERY))
    await reply_ready.wait()
    await writer.remember([make_trajectory("B")])
    late_reads = [asyncio.create_task(reader.retrieve(QUERY)) for _ in range(64)]
    await asyncio.sleep(0)
    sync_count = memory.get_stats().syncs
    release_reply.set()
    assert {get_answers(result)[0] for result in await asyncio.gather(*late_reads)} == {"B"}
    assert memory.get_stats().syncs - sync_count < 8
    await early_read


async def test_strong_recall_uses_latest_composer_unless_pinned(harness):
    agent, new_composer = harness.create_session(drop_invalidations=True), ComposerVersion(1, "trained")
    await agent.remember([make_trajectory("A")])
    first_recall = await agent.recall(QUERY, SOLVER)
    await harness.bank.publish_composer(new_composer)
    assert (await agent.compose(first_recall.retrieval, QUERY, SOLVER)).composer == new_composer
    second_recall = await agent.recall(QUERY, SOLVER)
    pinned_recall = await agent.recall(QUERY, SOLVER, composer=COMPOSER)
    assert (
        second_recall.latents
        == make_fake_latents(second_recall.retrieval.build_composer_request(QUERY.text, SOLVER), new_composer)
        != first_recall.latents
    )
    assert (pinned_recall.latents, pinned_recall.version.composer, pinned_recall.tier) == (
        first_recall.latents,
        0,
        "local",
    )
    assert not harness.find_anomalies("strong")


async def test_bounded_read_lags_at_most_max_versions(harness):
    writer, reader = await create_stale_reader(harness, level="bounded", max_versions=2, max_seconds=600)
    await writer.remember([make_trajectory("C")])
    assert get_answers(await reader.retrieve(QUERY)) == ["A"]
    await writer.remember([make_trajectory("D")])
    assert get_answers(await reader.retrieve(QUERY)) == ["D"]
    assert not harness.find_anomalies("bounded")


async def test_bounded_read_refreshes_or_fails_after_max_seconds(harness):
    writer, reader = await create_stale_reader(harness, level="bounded", max_seconds=0.05)
    await asyncio.sleep(0.06)
    assert get_answers(await reader.retrieve(QUERY)) == ["B"]
    await writer.remember([make_trajectory("C")])
    await harness.bank.shards[0].close()
    await asyncio.sleep(0.06)
    with pytest.raises(ServiceError):
        await reader.retrieve(QUERY)
    assert not harness.find_anomalies("bounded")


async def test_causal_read_reflects_own_writes_earlier_reads_and_observed_tokens(harness):
    writer, reader = await create_stale_reader(harness, level="causal", converge_seconds=600)
    assert get_answers(await reader.retrieve(QUERY)) == ["A"]
    relay = harness.create_session("relay")
    relay.observe(writer.token)
    reader.observe(pickle.loads(pickle.dumps(relay.token)))
    assert get_answers(await reader.retrieve(QUERY)) == ["B"]
    await reader.remember([make_trajectory("C")])
    assert get_answers(await reader.retrieve(QUERY)) == ["C"]
    [id] = await writer.remember([make_trajectory("D")])
    await reader.fetch(id)
    assert get_answers(await reader.retrieve(QUERY)) == ["D"]
    assert not harness.find_anomalies("causal")


@pytest.mark.parametrize("shards", [(10**9,), (10**9,) * 5])
async def test_causal_read_is_correct_with_token_from_another_bank(harness, shards):
    _, reader = await create_stale_reader(harness, level="causal")
    reader.observe(CausalToken(Version(shards, 99)))
    assert get_answers(await reader.recall(QUERY, SOLVER)) == ["B"]


async def test_eventual_read_stays_cached_after_lease_expiry_and_converges_without_invalidations(harness):
    _, slow_converging_reader = await create_stale_reader(harness, level="eventual", converge_seconds=600)
    fast_converging_reader = harness.create_session(drop_invalidations=True, level="eventual", converge_seconds=0.05)
    await fast_converging_reader.retrieve(QUERY)
    await harness.create_session().remember([make_trajectory("C")])
    await asyncio.sleep(0.25)
    stale_retrieval = await slow_converging_reader.retrieve(QUERY)
    assert get_answers(stale_retrieval) == ["A"] and stale_retrieval.age >= 0.25
    assert get_answers(await fast_converging_reader.retrieve(QUERY)) == ["C"]


async def test_invalidations_are_delivered_through_redis(redis_harness):
    harness, callbacks = redis_harness, []
    memory = harness.create_memory(level="eventual", converge_seconds=600)
    memory.faults.deliver_invalidation = lambda callback: callbacks.append(callback)
    await memory.wait_until_ready()
    reader = memory.session(Principal("reader"))
    assert get_answers(await reader.retrieve(QUERY)) == []
    await harness.create_session().remember([make_trajectory("A")])
    await async_wait_until(lambda: callbacks)
    assert get_answers(await reader.retrieve(QUERY)) == []
    callbacks[0]()
    assert get_answers(await reader.retrieve(QUERY)) == ["A"]


async def test_fault_injection_is_seeded_and_follows_settings():
    async def collect_deliveries(**settings):
        faults, delivered_indices = FaultInjector(FaultSettings(**settings)), []
        for index in range(100):
            faults.deliver_invalidation(lambda index=index: delivered_indices.append(index))
        immediate_count = len(delivered_indices)
        await asyncio.sleep(0.02)
        return delivered_indices, immediate_count

    assert await collect_deliveries() == (list(range(100)), 100)
    assert (
        await collect_deliveries(drop=0.5)
        == await collect_deliveries(drop=0.5)
        != await collect_deliveries(drop=0.5, seed=1)
    )
    assert 30 < (await collect_deliveries(drop=0.5))[1] < 70
    assert (await collect_deliveries(duplicate=1))[1] == 200
    delayed_indices, immediate_count = await collect_deliveries(delay_seconds=0.005, jitter_seconds=0.005)
    assert (sorted(delayed_indices), immediate_count) == (list(range(100)), 0)
    reordered_indices, _ = await collect_deliveries(reorder=0.3)
    assert reordered_indices != sorted(reordered_indices) and len(set(reordered_indices)) == len(reordered_indices) > 90
