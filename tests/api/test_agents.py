"""Addressable agents, and episodes that run in their actors, with simulated models."""

import dataclasses
import os
import sys
import threading
import types

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_runs import find_processes

from latenthive.actors.roster import Roster
from latenthive.actors.tasks.questions import Question
from latenthive.actors.teams.base import Team
from latenthive.cluster import Hive
from latenthive.protocols.episode_records import Decision
from latenthive.protocols.errors import AccessError, InputError
from latenthive.protocols.trajectories import Role

SETTINGS = {
    "simulation.enabled": True,
    "cluster": {"agents": 2, "agent_actors": 2, "composers": 2},
    "bank": {"shards": 1, "lease_seconds": 600},
    "consistency": {"level": "causal", "converge_seconds": 600},
    "faults.drop": 1.0,
    "memory.k": 1,
}
TASK_MODULE = """
import os
from latenthive.actors.tasks.base import Outcome

class ProcessIdTask:
    id = question = "Which process grades this?"
    instructions, gold = "", None

    def start(self):
        return self

    async def step(self, action):
        return Outcome(str(os.getpid()))
"""


@pytest.fixture(scope="module")
def hive(ray_cluster):
    with Hive(overrides=SETTINGS) as hive:
        yield hive


def get_answer(retrieval):
    return retrieval.hits[0].entry.trajectory.answer


def cache_stale_answer(writer, reader, task):
    """Every invalidation is dropped, so only a token can refresh the reader's cache."""
    writer.remember({task: "old"})
    assert get_answer(reader.search(task, level="strong")) == "old"
    writer.remember({task: "new"})
    assert get_answer(reader.search(task)) == "old"


def test_message_makes_the_senders_write_visible_to_the_receiver(hive):
    a, b = hive.get_agent(0), hive.get_agent(1)
    cache_stale_answer(a, b, "Which gate?")
    a.send(b, "The gate changed.")
    assert get_answer(b.search("Which gate?")) == get_answer(b.generate("Which gate?").retrieval) == "new"
    assert b.recall("Which gate?").latents != a.recall("Which gate?").latents
    message = hive.get_agent(1).receive()
    assert (message.sender, message.text, b.receive(timeout=0.01)) == (0, "The gate changed.", None)
    assert b.search("Which gate?").hits[0].entry.provenance.writer == a.principal.agent == "assistant-0"


@pytest.mark.parametrize("event", ["move", "restart"])
def test_agent_reads_its_own_write_after_its_session_is_lost(hive, event):
    a, b, task = hive.get_agent(0), hive.get_agent(1), f"Which desk after a {event}?"
    cache_stale_answer(b, a, task)
    if event == "move":
        hive.scale(actors=1)  # Moves b to the actor that caches the old answer.
    else:
        for process in find_processes(psutil.Process(), "ray::AgentActor"):
            process.kill()
    assert get_answer(b.search(task)) == "new"
    hive.scale(actors=2)


def test_agent_acts_with_its_own_rights(hive):
    a, b = hive.get_agent(0), hive.get_agent(1)
    hive.wait(hive.running.deployment.bank.grant(f"agent:{a.principal.agent}", "private"))
    ids = tuple(a.remember({"A secret?": "yes"}, "private"))
    assert a.search("A secret?", namespace="private").ids == ids
    with pytest.raises(AccessError, match=b.principal.agent):
        b.search("A secret?", namespace="private")


@pytest.mark.parametrize("index", [-1, 2, "0"])
def test_get_agent_rejects_invalid_index(hive, index):
    with pytest.raises(InputError, match="from 0 to 1"):
        hive.get_agent(index)


def test_task_from_a_module_that_actors_cannot_import_is_graded_in_every_actor(hive, monkeypatch):
    module = types.ModuleType("driver_only_tasks")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(TASK_MODULE, vars(module))
    groups = hive.collect([module.ProcessIdTask()] * 8)
    process_ids = {int(episode.trajectory.observations[0]) for group in groups for episode in group}
    assert process_ids == {process.pid for process in find_processes(psutil.Process(), "ray::AgentActor")}
    assert len(process_ids) == 2 and os.getpid() not in process_ids


def test_unpicklable_task_is_rejected_with_a_remedy(hive):
    @dataclasses.dataclass
    class LockedTask:
        lock: object
        id = question = instructions = gold = "x"

    with pytest.raises(InputError, match=r"LockedTask cannot be pickled.*start\(\)"):
        hive.collect([LockedTask(threading.Lock())])


def test_team_of_the_main_script_runs_and_records_decisions(hive, monkeypatch):
    role = Role("router", "routes")

    async def route(ask):
        ask.record_decision(ask.question, len(ask.task_id), -0.5)
        return await ask(role)

    monkeypatch.setattr(sys.modules["__main__"], "routing_team", Team((role,), route), raising=False)
    task = Question("Which route?", "A")
    [[episode, *_]] = hive.collect([task], overrides={"team.name": "__main__:routing_team"})
    assert episode.decisions == (Decision("Which route?", len(task.id), -0.5),)


@given(st.integers(1, 5), st.integers(0, 40), st.integers(1, 8))
def test_roster_uses_every_agent_and_actor(role_count, extra_agent_count, actor_count):
    roles, agent_count = tuple(map(str, range(role_count))), role_count + extra_agent_count
    roster = Roster(roles, agent_count, tuple(map(str, range(min(actor_count, agent_count)))), 0)
    actor_indices = range(len(roster.actor_names))
    assignments = [
        (actor_index, role, roster.get_agent_index(role, number))
        for actor_index in actor_indices
        for number in roster.get_episode_numbers(actor_index)
        for role in roles
    ]
    assert {agent_index for *_, agent_index in assignments} == set(range(agent_count))
    assert {roster.get_actor_index(agent_index) for agent_index in range(agent_count)} == set(actor_indices)
    assert all(roster.get_principal(agent_index).role == role for _, role, agent_index in assignments)
    if agent_count % role_count == 0 and agent_count >= role_count * actor_count:
        assert all(roster.get_actor_index(agent_index) == actor_index for actor_index, _, agent_index in assignments)
