import asyncio
import sys
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from latenthive.actors.teams.base import Reply, Team
from latenthive.actors.teams.graph import graph_team
from latenthive.actors.teams.registry import TEAMS, make_team
from latenthive.actors.teams.settings import TeamSettings
from latenthive.protocols.errors import InputError, ServiceError
from latenthive.protocols.trajectories import Role


class ScriptedAgents:
    """Runs a team. Each role returns its scripted replies in order, and then its own name."""

    def __init__(self, **script):
        self.script = {name: list(replies) for name, replies in script.items()}
        self.flow, self.roles, self.contexts = [], [], []
        self.active_count = self.max_concurrency = 0

    task_id, question = "id", "A question?"

    async def __call__(self, role, context=(), /):
        position = len(self.flow)
        self.flow.append((role.name, [reply.role for reply in context]))
        self.roles.append(role)
        self.contexts.append(list(context))
        self.active_count += 1
        self.max_concurrency = max(self.max_concurrency, self.active_count)
        await asyncio.sleep(0)
        self.active_count -= 1
        replies = self.script.get(role.name)
        return Reply(role.name, replies.pop(0) if replies else role.name, position)

    async def run_team(self, name, seed=0, **options):
        return await make_team(name, TeamSettings(**options), seed).play(self)


@pytest.mark.parametrize("name", TEAMS)
async def test_team_asks_exactly_its_roles_and_returns_answering_reply(name):
    agents, team = ScriptedAgents(), make_team(name, TeamSettings(), 0)
    action = await team.play(agents)
    assert set(agents.roles) == set(team.roles)
    assert agents.roles[action.position].answers
    for role in team.roles:
        assert role.name.isidentifier() and role.name.islower() and role.profile and role.instructions
        assert role.answers != role.name.startswith(("critic", "ranker"))


@pytest.mark.parametrize(
    ("name", "flow"),
    [
        ("solo", {"assistant": []}),
        ("autogen", {"assistant": [], "user_proxy": ["assistant"]}),
        ("camel", {"user_proxy": [], "actor": ["user_proxy"], "critic": ["actor"], "summariser": ["actor", "critic"]}),
        (
            "macnet",
            {
                "actor_1": [],
                "actor_2": [],
                "critic_1_3": ["actor_1"],
                "critic_2_3": ["actor_2"],
                "summariser": ["actor_1", "critic_1_3", "actor_2", "critic_2_3"],
            },
        ),
    ],
)
async def test_builtin_team_passes_expected_context(name, flow):
    agents = ScriptedAgents()
    action = await agents.run_team(name)
    assert agents.flow == list(flow.items())
    assert action.role == list(flow)[-1]


@pytest.mark.parametrize(
    ("topology", "edges", "summariser_inputs", "max_concurrency"),
    [
        ("chain", "1_2 2_3 3_4", "actor_3 critic_3_4", 1),
        ("star", "1_2 1_3 1_4", "actor_2 actor_3 actor_4", 3),
        ("mesh", "1_2 1_3 1_4 2_3 2_4 3_4", "actor_1 critic_1_4 actor_2 critic_2_4 actor_3 critic_3_4", 3),
        ("paper", "1_4 2_4 3_4", "actor_1 critic_1_4 actor_2 critic_2_4 actor_3 critic_3_4", 3),
    ],
)
async def test_macnet_topology_sets_edges_and_concurrency(topology, edges, summariser_inputs, max_concurrency):
    agents = ScriptedAgents()
    await agents.run_team("macnet", topology=topology, size=4)
    assert [name.removeprefix("critic_") for name, _ in agents.flow if name.startswith("critic")] == edges.split()
    assert agents.flow[-1] == ("summariser", summariser_inputs.split())
    assert agents.max_concurrency == max_concurrency


def test_random_topology_is_determined_by_seed():
    options = TeamSettings(topology="random", size=6)
    graphs = [make_team("macnet", options, seed).roles for seed in (1, 1, 2)]
    assert graphs[0] == graphs[1] != graphs[2]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.permutations(range(1, 7)), st.lists(st.sets(st.integers(0, 5), min_size=2, max_size=2), min_size=1))
def test_every_turn_reaches_summariser_in_any_acyclic_graph(nodes, pairs):
    edges = [(nodes[min(pair)], nodes[max(pair)]) for pair in pairs]
    agents = ScriptedAgents()
    action = asyncio.run(agents.run_team("macnet", edges=edges))
    parent_names = {parent for _, parents in agents.flow for parent in parents}
    assert action.role == "summariser"
    assert sorted(parent_names | {"summariser"}) == sorted(name for name, _ in agents.flow)
    assert {name for name in parent_names if name.startswith("critic")} == {f"critic_{a}_{b}" for a, b in edges}


@pytest.mark.parametrize("edges", [[(1, 1)], [(1, 2), (2, 3), (3, 1)]])
def test_settings_reject_cyclic_edges(edges):
    with pytest.raises(ValidationError, match=r"cycle .*1 -> "):
        TeamSettings(edges=edges)


async def test_dylan_stops_when_three_of_four_agree():
    agents = ScriptedAgents(debater_1=["Rome"], debater_2=["Paris."], debater_3=["paris"], debater_4=[" PARIS"])
    assert (await agents.run_team("dylan")).text == "Paris."
    assert len(agents.flow) == agents.max_concurrency == 4


async def test_dylan_drops_debaters_omitted_by_ranker():
    agents = ScriptedAgents(ranker=["debater_4, then 2."])
    action = await agents.run_team("dylan")
    all_debaters = [f"debater_{number}" for number in (1, 2, 3, 4)]
    top_debaters = ["debater_2", "debater_4"]
    assert agents.flow[:8] == [(name, []) for name in all_debaters] + [(name, all_debaters) for name in all_debaters]
    assert agents.flow[8][0] == "ranker"
    assert sorted(reply.position for reply in agents.contexts[8]) == [4, 5, 6, 7]
    assert agents.flow[9:] == [(name, top_debaters) for name in top_debaters]
    assert action.position == 9


@pytest.mark.parametrize("ranking", ["They are all good.", "debater_2 and debater_2", "7 and 9", "1.2"])
async def test_dylan_ignores_unparsable_ranking_and_returns_plurality(ranking):
    agents = ScriptedAgents(ranker=[ranking], debater_3=["c", "c", "same"], debater_4=["d", "d", "same"])
    assert (await agents.run_team("dylan")).text == "same"
    assert len(agents.flow) == 13


@pytest.mark.parametrize("texts", [["", "", "", "x"], [f"def f(a, b):\n    return a {sign} b" for sign in "+-*/"]])
async def test_dylan_finds_no_consensus_in_empty_replies_or_different_programs(texts):
    agents = ScriptedAgents(**{f"debater_{number}": [text] for number, text in enumerate(texts, 1)})
    await agents.run_team("dylan")
    assert len(agents.flow) > 4


async def test_failed_turn_propagates_error_and_cancels_peers():
    cancel_event = asyncio.Event()

    async def ask(role, context=(), /):
        if role.name == "actor_2":
            raise ServiceError("engine lost")
        try:
            await asyncio.Event().wait()
        finally:
            cancel_event.set()

    ask.task_id = ask.question = ""
    with pytest.raises(ServiceError, match="engine lost"):
        await make_team("macnet", TeamSettings(), 0).play(ask)
    await asyncio.wait_for(cancel_event.wait(), 10)


async def test_instructions_replace_prompts_by_name_or_family():
    agents, prompts = ScriptedAgents(), {"critic": "Doubt.", "critic_2_3": "", "user_proxy": "For another team."}
    await agents.run_team("macnet", instructions=prompts)
    instructions_by_role = {role.name: role.instructions for role in agents.roles}
    assert (instructions_by_role["critic_1_3"], instructions_by_role["critic_2_3"]) == ("Doubt.", "")
    assert instructions_by_role["actor_1"] not in ("", instructions_by_role["actor_2"])
    assert set(make_team("macnet", TeamSettings(instructions=prompts), 0).roles) == set(agents.roles)
    with pytest.raises(InputError, match=r"asistant.*Choose from.*assistant"):
        make_team("solo", TeamSettings(instructions={"asistant": "x"}), 0)


WRITER, EDITOR = Role("writer", "drafts"), Role("editor", "edits")


@pytest.fixture
def user_module(monkeypatch):
    module = types.ModuleType("my_teams")
    monkeypatch.setitem(sys.modules, "my_teams", module)
    return module


@pytest.mark.parametrize("as_function", [False, True])
async def test_make_team_loads_import_path(user_module, as_function):
    team = graph_team({WRITER: [], EDITOR: [WRITER]})
    user_module.team = (lambda settings, seed: team) if as_function else team
    agents = ScriptedAgents()
    await agents.run_team("my_teams:team", instructions={"editor": "Shorten it."})
    assert agents.flow == [("writer", []), ("editor", ["writer"])]
    assert agents.roles[1].instructions == "Shorten it."


@pytest.mark.parametrize(
    ("team", "message"),
    [
        (3, "is not a Team"),
        (lambda: None, "settings, seed"),
        (Team((WRITER, WRITER), lambda ask: ask(WRITER)), "unique names"),
        (Team((WRITER,), lambda ask: ask(EDITOR)), "not among its roles"),
        (Team((WRITER,), lambda ask: asyncio.sleep(0, "text")), "returned a str"),
        (lambda settings, seed: graph_team({WRITER: [EDITOR], EDITOR: [WRITER]}), "unsatisfiable dependencies"),
    ],
)
async def test_invalid_team_raises_input_error(user_module, team, message):
    user_module.team = team
    with pytest.raises(InputError, match=message):
        await ScriptedAgents().run_team("my_teams:team")
