import asyncio

import pytest
from memory_harness import CRITIC, QUERY, SOLVER, get_answers, make_trajectory
from polling import async_wait_until

from latenthive.protocols.access import OWNER, RIGHTS, Principal
from latenthive.protocols.errors import AccessError, InputError
from latenthive.protocols.levels import LEVELS
from latenthive.protocols.reads import Query
from latenthive.protocols.trajectories import Turn

VAULT_QUERY = Query(QUERY.text, namespaces=("vault",))


async def export_entries(agent):
    return [entry async for entry in agent.scan(namespace="vault")]


# Each call gets an agent in the default namespace, and a retrieval of the only entry in the namespace "vault".
REQUIRED_RIGHTS = {
    "search": ({"read"}, lambda agent, retrieval: agent.retrieve(VAULT_QUERY, "eventual")),
    "search of two": ({"read"}, lambda agent, retrieval: agent.retrieve(Query("x", namespaces=("default", "vault")))),
    "fetch": ({"read"}, lambda agent, retrieval: agent.fetch(retrieval.ids[0])),
    "fetch a turn": ({"read"}, lambda agent, retrieval: agent.fetch_turn(retrieval.ids[0], 0)),
    "export": ({"read"}, lambda agent, retrieval: export_entries(agent)),
    "get": ({"read"}, lambda agent, retrieval: agent.get("key", "vault")),
    "reuse a retrieval": ({"read"}, lambda agent, retrieval: agent.reuse("retrieval")),
    "recall": ({"read", "act"}, lambda agent, retrieval: agent.recall(VAULT_QUERY, SOLVER, "eventual")),
    "compose": ({"read", "act"}, lambda agent, retrieval: agent.compose(retrieval, QUERY, SOLVER)),
    "reuse latents": ({"read", "act"}, lambda agent, retrieval: agent.reuse("recall")),
    "reuse a result": ({"read", "act"}, lambda agent, retrieval: agent.reuse("result")),
    "cite in a note": ({"cite"}, lambda agent, retrieval: agent.note("key", "text", sources=retrieval.ids)),
    "cite in a run": ({"cite"}, lambda agent, retrieval: agent.remember([make_trajectory("B")], sources=retrieval.ids)),
    "publish": ({"read", "cite"}, lambda agent, retrieval: agent.publish("name", retrieval)),
    "remember": (
        {"write"},
        lambda agent, retrieval: agent.remember([make_trajectory("B", "other", "x")], namespace="vault"),
    ),
    "put": ({"write"}, lambda agent, retrieval: agent.put("key", 1, "vault")),
    "compare and set": ({"read", "write"}, lambda agent, retrieval: agent.compare_and_set("key", 1, 2, "vault")),
    "end a task": ({"write"}, lambda agent, retrieval: agent.end_task("task", "vault")),
    "forget": ({"write"}, lambda agent, retrieval: agent.forget(retrieval.ids[0])),
}


async def test_each_operation_requires_exactly_its_rights_with_warm_caches(redis_harness):
    memory = redis_harness.create_memory()
    owner = memory.session(OWNER)
    await owner.remember([make_trajectory("A", turns=(Turn("solver", "x"),))], namespace="vault")
    recall = await owner.recall(VAULT_QUERY, SOLVER)
    await owner.publish("recall", recall)
    await owner.publish("retrieval", recall.retrieval)
    await owner.publish("result", 42, sources=recall.retrieval.ids)
    other_memory = redis_harness.create_memory()

    async def create_sessions(name, rights):
        await redis_harness.bank.grant(f"agent:{name}", "vault", rights)
        return [process_memory.session(Principal(name)) for process_memory in (memory, other_memory)]

    for operation, (required_rights, call) in REQUIRED_RIGHTS.items():
        for missing_right in required_rights:
            for agent in await create_sessions(f"no {missing_right}", set(RIGHTS) - {missing_right}):
                with pytest.raises(AccessError, match=f"no right to {missing_right} in namespace 'vault'"):
                    await call(agent, recall.retrieval)
        for agent in await create_sessions(operation, required_rights):
            await call(agent, recall.retrieval)


@pytest.mark.parametrize(
    ("subject", "authorized_count"), [("agent:ada", 1), ("role:critic", 2), ("team:red", 3), ("everyone", 4)]
)
async def test_grant_subject_determines_which_agents_can_read(harness, subject, authorized_count):
    await harness.bank.grant(subject, "vault")
    principal_fields = [
        ("ada", "critic", "red"),
        ("bo", "critic", "red"),
        ("cy", "solver", "red"),
        ("critic", "red", "ada"),
    ]
    agents = [harness.create_session(*fields) for fields in principal_fields]
    results = await asyncio.gather(*(agent.retrieve(VAULT_QUERY) for agent in agents), return_exceptions=True)
    assert [not isinstance(result, AccessError) for result in results] == [n < authorized_count for n in range(4)]


async def test_namespaces_with_similar_names_are_isolated(redis_harness):
    harness = redis_harness
    names = ["team", "team1", "team:1", "team/1", "team%", "team_", "team*", "Team", "{team}", "team ", "team' OR ''='"]
    memory, agents, ids = harness.create_memory(), {}, {}
    for name in names:
        await harness.bank.grant(f"agent:{name}", name)
        agents[name] = memory.session(Principal(name), name)
        [ids[name]] = await agents[name].remember([make_trajectory(name)])
        await agents[name].put("key", name, task="task")
    for _ in ("cold", "warm"):
        for name, agent in agents.items():
            assert get_answers(await agent.recall(Query(QUERY.text, k=20), SOLVER)) == [name]
    with pytest.raises(AccessError):
        await agents["team"].forget(ids["team1"])
    await agents["team"].forget(ids["team"])
    await agents["team"].end_task("task")
    for name in names[1:]:
        assert [entry.id async for entry in agents[name].scan()] == [ids[name]]
        assert await agents[name].get("key", task="task") == name


async def test_revoke_applies_to_warm_caches_and_pending_fills_and_survives_restart(redis_harness):
    harness, agent = redis_harness, redis_harness.create_session(drop_invalidations=True, level="eventual")
    await agent.remember([make_trajectory("A")])
    await agent.recall(QUERY, SOLVER)
    harness.composer.unblocked.clear()
    pending_recall = asyncio.create_task(agent.recall(QUERY, CRITIC))
    await async_wait_until(lambda: len(harness.composer.calls) == 2)
    await harness.bank.revoke("everyone", rights=["act"])
    harness.composer.unblocked.set()
    with pytest.raises(AccessError):
        await pending_recall
    await harness.restart_bank()
    for level in LEVELS:
        with pytest.raises(AccessError):
            await agent.recall(QUERY, SOLVER, level)
    assert get_answers(await agent.retrieve(QUERY)) == ["A"]
    await harness.bank.grant("role:solver", rights=["act"])
    assert get_answers(await agent.recall(QUERY, SOLVER)) == ["A"]


async def test_store_requires_owner_and_grant_validates_arguments(harness):
    agent = harness.create_session()
    entry = await agent.fetch((await agent.remember([make_trajectory("A")]))[0])
    with pytest.raises(AccessError):
        await agent.store([entry])
    for grant in [("ada", "vault"), ("role:", "vault"), ("everyone", ""), ("everyone", "vault", "read")]:
        with pytest.raises(InputError):
            await harness.bank.grant(*grant)


async def test_compose_reuses_published_retrieval_without_searching(redis_harness):
    harness, solver_session, memory = redis_harness, redis_harness.create_session(), redis_harness.create_memory()
    await solver_session.remember([make_trajectory("A", turns=(Turn("critic", "too short"),))])
    recall = await solver_session.recall(QUERY, SOLVER)
    await solver_session.publish("atlantis", recall, to=["role:critic"])
    assert await harness.create_session("bystander").reuse("atlantis") is None

    critic_session = memory.session(Principal("bo", "critic"))
    shared_recall = await critic_session.reuse("atlantis")
    assert (shared_recall.latents, shared_recall.tier, shared_recall.version) == (
        recall.latents,
        "shared",
        recall.version,
    )
    assert critic_session.token.version.covers(recall.retrieval.version)
    critic_recall = await critic_session.compose(shared_recall.retrieval, QUERY, CRITIC)
    assert (memory.get_stats().searches, memory.get_stats().embedded) == ({}, 0)
    assert critic_recall.latents == (await solver_session.recall(QUERY, CRITIC)).latents != recall.latents


@pytest.mark.parametrize("with_redis", [False, True])
async def test_forgetting_a_source_invalidates_its_artifacts(redis_harness, with_redis):
    harness = redis_harness
    harness.redis_url = harness.redis_url if with_redis else None
    agent = harness.create_session(drop_invalidations=True)
    [id] = await agent.remember([make_trajectory("A")])
    retrieval = await agent.retrieve(QUERY)
    await agent.publish("found", retrieval)
    await agent.publish("looked up", {"pages": [1, 2]}, sources=[id])
    await agent.publish("free", "text")
    assert ((await agent.reuse("found")).hits, await agent.reuse("looked up")) == (retrieval.hits, {"pages": [1, 2]})
    await harness.bank.forget(id)
    assert [await agent.reuse(name) for name in ("found", "looked up", "free", "never")] == [None, None, "text", None]
    await harness.restart_bank()
    assert get_answers(await harness.create_session().compose(retrieval, QUERY, SOLVER)) == []
