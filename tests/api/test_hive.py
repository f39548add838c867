"""The Python API, with simulated models. Tests that need real models are in server/test_real_models.py."""

import asyncio
import dataclasses
import runpy
import sys

import pytest
import ray
from endpoints import EXAMPLES, SMALL_CLUSTER_OVERRIDES

from latenthive.cluster import Hive
from latenthive.cluster.deployment import deployment
from latenthive.protocols.errors import InputError
from latenthive.protocols.generation import Message, Sampling
from latenthive.protocols.trajectories import Role, Trajectory

SETTINGS = SMALL_CLUSTER_OVERRIDES | {"simulation.enabled": True}


@pytest.fixture(scope="module")
def hive(ray_cluster):
    with Hive(overrides=SETTINGS) as hive:
        yield hive


def test_search_returns_remembered_entries_until_forgotten(hive):
    peru, chad = hive.remember({"Capital of Peru?": "Lima", "Capital of Chad?": "N'Djamena"})
    assert hive.search("Capital of Peru?").ids == (peru, chad)
    assert hive.search("Capital of Chad?", 1).hits[0].entry.trajectory.answer == "N'Djamena"
    recall = hive.recall("Capital of Peru?")
    assert recall.latents == hive.generate("Capital of Peru?").completion.prompt.latents
    assert recall.latents != hive.recall("Capital of Peru?", Role("poet", "rhymes")).latents

    assert (hive.forget(peru), hive.forget(peru)) == (1, 0)
    assert hive.recall("Capital of Peru?").retrieval.ids == hive.generate("Capital of Peru?").retrieval.ids == (chad,)


def test_namespaces_are_isolated(hive):
    ids = tuple(hive.remember([Trajectory("t", "A task", "an answer")], "apart"))
    for retrieval in (
        hive.search("A task", namespace="apart"),
        hive.recall("A task", namespace="apart").retrieval,
        hive.generate("A task", namespace="apart").retrieval,
    ):
        assert retrieval.ids == ids
    assert ids[0] not in hive.search("A task").ids


def test_caller_system_prompt_overrides_role_instructions(hive):
    assert hive.brief("Hi", "critic").messages[0] == Message("system", hive.running.roles["critic"].instructions)
    messages = [Message("system", "Be kind."), Message("user", "Hi")]
    assert hive.brief(messages, "critic").messages[0] == messages[0]
    assert len(hive.generate(messages, sampling=Sampling(3)).completion.reply_ids) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hive: hive.recall("Hi", "nobody"), "Unknown role"),
        (lambda hive: hive.search("Hi", 0), "k is 0"),
        (lambda hive: hive.generate("Hi", level="firm"), "not a consistency level"),
        (lambda hive: hive.generate("Hi", namespace=""), "cannot be a namespace"),
        (lambda hive: hive.generate([{"role": "user", "content": "Hi"}]), "Message"),
        (lambda hive: hive.generate([Message("system", "Hi")]), "no user message"),
        (lambda hive: hive.remember("a task"), "task: answer"),
        (lambda hive: hive.remember({"2 + 2?": 4}), "must be text"),
        (lambda hive: hive.serve("").__enter__(), "secret"),
    ],
)
def test_invalid_input_raises_descriptive_error(hive, call, message):
    with pytest.raises(InputError, match=message):
        call(hive)


async def test_async_hive_supports_concurrent_calls(ray_cluster):
    async with Hive(overrides=SETTINGS) as hive:
        ids = await hive.remember({f"Task {n}": "done" for n in range(8)})
        turns = await asyncio.gather(*(hive.generate(f"Task {n}") for n in range(8)))
    assert [turn.retrieval.ids[0] for turn in turns] == ids


def test_consistency_example_reports_stale_reads_only_at_weak_levels(ray_cluster, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", *(f"{key}={value}" for key, value in SMALL_CLUSTER_OVERRIDES.items())])
    runpy.run_path(str(EXAMPLES / "consistency_experiment.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "strong: 0 of" in output and "eventual: 0 of" not in output
    assert "own level: True" in output and "as strong: False" in output


def test_remember_stores_a_forgotten_fact_again_unless_it_is_a_retry(hive):
    fact = {"Capital of Mali?": "Bamako"}
    hive.forget(*hive.remember(fact, "retries"))
    assert hive.search("Capital of Mali?", namespace="retries").ids == ()
    assert tuple(hive.remember(fact, "retries")) == hive.search("Capital of Mali?", namespace="retries").ids
    hive.forget(*hive.remember(fact, "retries", write_id="request 7"))
    assert hive.remember(fact, "retries", write_id="request 7") == [""]


def test_causal_read_sees_the_callers_write_when_every_invalidation_is_lost(ray_cluster):
    settings = {"faults.drop": 1.0, "consistency": {"level": "causal", "converge_seconds": 600}, "bank.shards": 2}
    with Hive(overrides=SETTINGS | settings) as hive:
        for answer in ("first", "second", "third"):
            ids = tuple(hive.remember({"Which desk?": answer}))
            assert hive.generate("Which desk?").retrieval.ids == ids


def test_scaling_the_agents_keeps_the_configured_actor_count(hive):
    hive.scale(agents=6)
    assert (hive.running.population.size, len(hive.running.deployment.agents.members)) == (6, 1)


def test_scaling_the_engines_uses_a_node_that_joined_after_the_start(hive, monkeypatch):
    (node,) = hive.running.deployment.nodes
    # Ray does not know this id. An engine's node affinity is soft, so it still starts.
    idle_node = dataclasses.replace(node, id=ray.NodeID.from_random().hex())
    spawn_actor, requested_node_ids = deployment.spawn_actor, []

    def record_node_and_spawn(*arguments, **options):
        requested_node_ids.append(options["scheduling_strategy"].node_id)
        return spawn_actor(*arguments, **options)

    monkeypatch.setattr(deployment, "list_nodes", lambda: [node, idle_node])
    monkeypatch.setattr(deployment, "spawn_actor", record_node_and_spawn)
    hive.scale(engines=2)
    hive.scale(engines=1)
    assert requested_node_ids == [idle_node.id]
