"""Mutation tests: each scenario has no anomaly, and has one once the safeguard that it depends on is disabled."""

import asyncio

import pytest
from memory_harness import QUERY, SOLVER, FillBarrier, MemoryHarness, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.memory_hierarchy.bank.log import ShardLog
from latenthive.memory_hierarchy.cache import searches
from latenthive.memory_hierarchy.cache.view import BankView
from latenthive.memory_hierarchy.read_path import SessionReader
from latenthive.protocols.access import Principal
from latenthive.protocols.changes import ChangeLogTail
from latenthive.protocols.errors import AccessError
from latenthive.protocols.leases import Leases
from latenthive.protocols.reads import Query


async def read_after_forget(harness):
    writer = harness.create_session("writer")
    reader = harness.create_session("reader", drop_invalidations=True, level="eventual")
    [id] = await writer.remember([make_trajectory("A")])
    await reader.recall(QUERY, SOLVER)
    await reader.recall(QUERY, SOLVER, "strong")
    await writer.forget(id)
    await reader.recall(QUERY, SOLVER)
    return harness.find_anomalies()


async def read_after_revoke(harness):
    reader = harness.create_session("reader", drop_invalidations=True, level="eventual")
    await reader.remember([make_trajectory("A")])
    await reader.recall(QUERY, SOLVER)
    await reader.recall(QUERY, SOLVER, "strong")
    await harness.bank.revoke("everyone")
    try:
        await reader.recall(QUERY, SOLVER)
    except AccessError:
        return harness.find_anomalies()
    return harness.find_anomalies() or {"unrecorded leak"}


async def read_after_write(harness):
    writer, reader = harness.create_session("writer"), harness.create_session("reader", drop_invalidations=True)
    await writer.remember([make_trajectory("far", "mu", "capital of mu")])
    await reader.retrieve(QUERY)
    await writer.remember([make_trajectory("near")])
    await reader.retrieve(QUERY)
    return harness.find_anomalies()


async def read_after_message(harness):
    writer = harness.create_session("writer")
    reader = harness.create_session("reader", drop_invalidations=True, level="causal", converge_seconds=600)
    await reader.retrieve(QUERY)
    await writer.remember([make_trajectory("A")])
    reader.observe(writer.token)
    await reader.retrieve(QUERY)
    return harness.find_anomalies()


async def resend_write_after_forget(harness):
    agent = harness.create_session()
    [id] = await agent.remember([make_trajectory("A")])
    await agent.forget(id)
    await harness.restart_bank()
    await agent.remember([make_trajectory("A")])
    return {"resurrected"} if (await agent.retrieve(QUERY)).hits else harness.find_anomalies()


async def finish_fill_after_write(harness):
    writer = harness.create_session("writer")
    memory = harness.create_memory(drop_invalidations=True, converge_seconds=600)
    reader = memory.session(Principal("reader"))
    redis_reader = harness.create_session(
        "watcher", drop_invalidations=True, level="eventual", converge_seconds=600, cache={"local_megabytes": 0}
    )
    await writer.remember([make_trajectory("A")])
    for agent in (redis_reader, reader):
        await agent.retrieve(Query("another question"), "eventual")
    barrier = FillBarrier(memory)
    blocked_read = asyncio.create_task(reader.retrieve(QUERY))
    await async_wait_until(lambda: barrier.blocked_count)
    barrier.stop_blocking_new_fills()
    await writer.remember([make_trajectory("B")])
    assert get_answers(await reader.retrieve(QUERY)) == ["B"]
    barrier.release()
    assert get_answers(await blocked_read) == ["A"]
    local_retrieval = await reader.retrieve(QUERY, "eventual")
    redis_retrieval = await redis_reader.retrieve(QUERY)
    assert (local_retrieval.tier, redis_retrieval.tier) == ("local", "redis")
    assert get_answers(await reader.retrieve(QUERY)) == ["B"]
    return {
        f"overwritten in {result.tier}" for result in (local_retrieval, redis_retrieval) if get_answers(result) != ["B"]
    }


def trace_without_tombstones(log, ids, trace=ShardLog.get_entry_statuses):
    return {id: entry_trace for id, entry_trace in trace(log, ids).items() if entry_trace.is_present}


MUTATIONS = {
    "the bank's wait for leases": (read_after_forget, Leases, "get_wait_seconds", lambda *_: 0, {"forgotten-entry"}),
    "the end of a cache's lease": (read_after_forget, BankView, "has_lease", lambda _: True, {"forgotten-entry"}),
    "the lease on rights": (read_after_revoke, BankView, "has_lease", lambda _: True, {"revoked-entry"}),
    "the caches' tombstones": (read_after_forget, ChangeLogTail, "is_removed", lambda *_: False, {"forgotten-entry"}),
    "the log's tombstones": (
        resend_write_after_forget,
        ShardLog,
        "get_entry_statuses",
        trace_without_tombstones,
        {"resurrected"},
    ),
    "the version comparison": (read_after_write, searches, "covers_shards", lambda *_: True, {"stale-read"}),
    "revalidation": (read_after_write, ChangeLogTail, "is_search_valid", lambda *_: True, {"omitted-entry"}),
    "the session token": (
        read_after_message,
        SessionReader,
        "_observe_version",
        lambda *_: None,
        {"missed-dependency"},
    ),
    "the order of fills": (
        finish_fill_after_write,
        searches,
        "compute_version_rank",
        lambda _: 0,
        {"overwritten in local", "overwritten in redis"},
    ),
}


@pytest.mark.parametrize("scenario", dict.fromkeys(scenario for scenario, *_ in MUTATIONS.values()))
async def test_scenario_has_no_anomalies(redis_harness, scenario):
    assert await scenario(redis_harness) == set()


@pytest.mark.parametrize("safeguard", MUTATIONS)
async def test_disabled_safeguard_causes_expected_anomaly(tmp_path, redis_server, monkeypatch, safeguard):
    scenario, target, attribute_name, replacement, expected_anomalies = MUTATIONS[safeguard]
    monkeypatch.setattr(target, attribute_name, replacement)
    # With the bank's lease wait disabled, the lease must not expire even if the test runs slowly.
    async with MemoryHarness(tmp_path, redis_server.url, lease_seconds=600 if target is Leases else 0.1) as harness:
        assert await scenario(harness) == expected_anomalies


def test_forget_waits_for_each_holder_until_acknowledgement_or_lease_expiry():
    leases = Leases(10, now=0, reopened=False)
    leases.renew_lease("idle", 4, now=1)
    leases.renew_lease("busy", 4, now=3)
    leases.set_barrier(5)
    pending_acks = leases.get_pending_acks()
    leases.renew_lease("busy", 4, now=4)  # The reply may be lost, so this renewal acknowledges nothing.
    leases.renew_lease("newcomer", -1, now=4)
    assert leases.get_wait_seconds(pending_acks, now=4) == 9
    leases.renew_lease("busy", 5, now=5)
    assert (leases.get_wait_seconds(pending_acks, now=5), leases.get_wait_seconds(pending_acks, now=11)) == (6, 0)
    restarted_leases = Leases(10, now=20, reopened=True)
    assert restarted_leases.get_wait_seconds(restarted_leases.get_pending_acks(), now=21) == 9
