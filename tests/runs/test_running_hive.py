"""Every team, task kind and design, and the training invariants, on one hive with tiny real models."""

import asyncio
import dataclasses
import json
import zlib

import numpy as np
import psutil
import pytest
import safetensors.numpy
from processes import is_loopback
from tiny_runs import find_processes, read_stage_metrics, write_config

from latenthive.actors.checkpoints import format_composer_filename
from latenthive.actors.group_outbox import GroupReference
from latenthive.actors.runtime.rpc import connect_actor
from latenthive.actors.tasks.base import Outcome
from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.settings import TaskSettings
from latenthive.actors.teams.registry import TEAMS
from latenthive.cluster.deployment.population import make_rollout_spec
from latenthive.cluster.hive import Hive
from latenthive.cluster.training.learners import Learners
from latenthive.cluster.training.lmpo import collect_training_group, make_training_specs, run_lmpo
from latenthive.memory_hierarchy.composer.composer import Composer
from latenthive.memory_hierarchy.designs.registry import DESIGNS
from latenthive.protocols.errors import ServiceError
from latenthive.protocols.rollouts import Group, Sample

pytestmark = pytest.mark.timeout(600)
DOMAIN = """(define (domain lamp) (:predicates (lit ?x))
  (:action light :parameters (?x) :precondition (not (lit ?x)) :effect (lit ?x)))"""
PROBLEM = "(define (problem {0}) (:domain lamp) (:objects {0}) (:init) (:goal (lit {0})))"


@dataclasses.dataclass
class HashRewardTask:
    """A two-step task whose reward is a hash of the replies, so that every sample has a nonzero advantage."""

    id: str
    instructions = ""
    gold = None
    actions: tuple = ()
    question = property(lambda self: f"thing {self.id}")

    def start(self):
        return HashRewardTask(self.id)

    async def step(self, action):
        self.actions += (action,)
        return Outcome("Again.", len(self.actions) == 2, zlib.crc32(repr(self.actions).encode()) / 2**32)


HASH_REWARD_TASKS = [HashRewardTask(name) for name in "abcd"]


@pytest.fixture(scope="module")
def hive(tmp_path_factory, tiny_model, tiny_embedder):
    directory = tmp_path_factory.mktemp("hive")
    settings = {"team.debaters": 3, "team.rounds": 2, "team.size": 2, "lmpo.group_size": 2, "lmpo.lr": 0.003}
    settings |= {"memory.text_until_trained": False, "composer.min_similarity": -1}
    config = write_config(directory, tiny_model, tiny_embedder, settings | {"warm_start.steps": 0, "lmpo.steps": 0})
    with Hive(directory / "run", config) as hive:
        hive.train(directory / "train.jsonl")
        yield hive


@pytest.fixture(scope="module")
def learners(hive):
    with Learners(hive.running.deployment, hive.running.versions) as group:
        yield group


@pytest.fixture(scope="module")
def tasks_by_kind(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kinds")
    (directory / "questions.csv").write_text("question,answer\nCapital of Peru?,Lima\nCapital of Mali?,Bamako\n")
    (directory / "search.csv").write_text("question,answer\nRiver of Rome?,Tiber\nRiver of Cairo?,Nile\n")
    (directory / "corpus.csv").write_text("text\nThe Tiber runs through Rome.\nThe Nile runs through Cairo.\n")
    code = [
        {
            "task_id": name,
            "prompt": f"def {name}():\n",
            "entry_point": name,
            "canonical_solution": "    return 1\n",
            "test": "def check(candidate):\n    assert candidate() == 1\n",
        }
        for name in ("one", "unit")
    ]
    (directory / "code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in code))
    (directory / "lamp").mkdir()
    (directory / "lamp.pddl").write_text(DOMAIN)
    for name in ("hall", "porch"):
        (directory / "lamp" / f"{name}.pddl").write_text(PROBLEM.format(name))
    return {
        "question": load_tasks(directory / "questions.csv"),
        "search": load_tasks(directory / "search.csv", TaskSettings(corpus=str(directory / "corpus.csv"))),
        "code": load_tasks(directory / "code.jsonl"),
        "pddl": load_tasks(directory / "lamp.pddl", TaskSettings(max_steps=2)),
    }


def run_lmpo_steps(hive, learners, step_count, overrides=()):
    """Runs `step_count` more LMPO steps, and returns their metrics rows."""
    async_hive = hive.running
    config = hive.config.override(overrides).override(
        {"lmpo.steps": async_hive.versions.progress.lmpo_steps + step_count}
    )
    context = dataclasses.replace(async_hive, config=config)
    hive.wait(run_lmpo(context, learners, HASH_REWARD_TASKS, HASH_REWARD_TASKS[:1]))
    return read_stage_metrics(async_hive.run_directory.path, "lmpo")[-step_count:]


def spy_on_groups(hive, learners, monkeypatch):
    """Fetches each group from its actor, as the learner does."""
    groups, run_step = [], learners.run_lmpo_step

    async def record_step(get_groups, *arguments):
        async def record_groups(indices, lost_index):
            references = await get_groups(indices, lost_index)
            for reference in references.values():
                groups.append(await connect_actor(reference.actor_name, "An agent", 60).get_group(reference))
            return references

        return await run_step(record_groups, *arguments)

    monkeypatch.setattr(learners, "run_lmpo_step", record_step)
    return groups


def train_on_groups(hive, learners, groups):
    async def get_groups(indices, lost_index):
        return {index: groups[index] for index in indices}

    return hive.wait(learners.run_lmpo_step(get_groups, len(groups), 1))


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("kind", ["question", "search", "code", "pddl"])
def test_every_team_runs_every_task_kind_with_every_design(hive, tasks_by_kind, team, kind):
    first_task, second_task = tasks_by_kind[kind]
    if kind == "code":
        try:
            assert hive.wait(first_task.start().step(first_task.gold)).success
        except ServiceError as error:
            pytest.skip(str(error))

    async def run_design(design):
        """Stores an episode of the first task, then runs the second."""
        overrides, episodes = {"team.name": team, "memory.design": design}, []
        for task, online in ((first_task, True), (second_task, False)):
            score = await hive.running.evaluate([task], None, overrides, online=online, on_episode=episodes.append)
        return score, episodes[-1]

    async def run_all_designs():
        return dict(zip(DESIGNS, await asyncio.gather(*map(run_design, DESIGNS)), strict=True))

    roles = {role.name for role in make_rollout_spec(hive.config, None, team_name=team).team.roles}
    for design, (score, episode) in hive.wait(run_all_designs()).items():
        trajectory = episode.trajectory
        assert (score.tasks, score.ungradable, trajectory.task_id) == (1, 0, second_task.id), design
        assert 0 <= trajectory.reward <= 1 and score.prompt_tokens > 0 and score.reply_tokens >= len(trajectory.turns)
        assert {turn.role for turn in trajectory.turns} <= roles and len(trajectory.turns) == len(episode.turns)
        assert {turn.step for turn in trajectory.turns} == ({0, 1} if kind == "pddl" else {0})
        assert {turn.completion.prompt.latents is not None for turn in episode.turns} == {design == "latent"}
        assert (score.composer_tokens > 0) == (design == "latent")
        hits = [hit for turn in episode.turns if turn.retrieval for hit in turn.retrieval.hits]
        assert all(hit.entry.task_id != second_task.id for hit in hits), design
        if design in ("none", "text", "latent"):
            assert bool(hits) == (design != "none")


@pytest.mark.parametrize(("team", "temperature"), list(zip(TEAMS, [1, 0.6] * len(TEAMS), strict=False)))
def test_lmpo_trains_every_turn_of_multi_turn_task_with_logprob_parity(hive, learners, monkeypatch, team, temperature):
    groups = spy_on_groups(hive, learners, monkeypatch)
    [row] = run_lmpo_steps(hive, learners, 1, {"team.name": team, "lmpo.max_lag": 0, "lmpo.temperature": temperature})
    samples = [sample for group in groups for sample in group.samples]
    completions = [completion for sample in samples for completion in sample.completions]
    assert len(samples) == 4 and all(len(sample.completions) >= 2 for sample in samples)
    assert row["tokens"] == sum(len(completion.reply_ids) for completion in completions) > 0
    assert not any(completion.prompt.latents.data for completion in completions)
    assert row["max_logprob_gap"] < 1e-4
    assert row["lag"] == 0 and row["composer"] != row["sampler"]


def test_agents_use_new_weights_before_and_after_actor_restart(hive, learners):
    async_hive, config = hive.running, hive.config
    run_lmpo_steps(hive, learners, 1)
    hive.wait(async_hive.versions.switch_composer(async_hive.versions.progress.latest))
    untrained, trained = (Composer(config.model, config.composer, config.seed) for _ in range(2))
    trained.load(
        (
            async_hive.run_directory.checkpoints / format_composer_filename(async_hive.versions.progress.latest)
        ).read_bytes()
    )

    def assert_trained_latents_served(name):
        [group] = hive.collect([HashRewardTask(name)])
        for latents in (turn.completion.prompt.latents for episode in group for turn in episode.turns):
            served_latents = np.frombuffer(latents.data, "<f4")
            trained_latents, untrained_latents = (
                composer([latents.composer_input])[0].detach().numpy().ravel() for composer in (trained, untrained)
            )
            assert (
                np.abs(served_latents - trained_latents).max() < 1e-4 < np.abs(served_latents - untrained_latents).max()
            )

    assert_trained_latents_served("before")
    for title in ("ray::ComposerActor", "ray::AgentActor"):
        processes = find_processes(psutil.Process(), title)
        assert processes
        for process in processes:
            process.kill()
    assert_trained_latents_served("after")


def test_agents_and_engines_scale_during_training(hive, learners, monkeypatch):
    async_hive, step = hive.running, learners.run_lmpo_step
    sizes = [{"agents": 8, "actors": 3, "engines": 2}, {}, {}, {}, {"agents": 2, "actors": 1, "engines": 1}]
    observed_states = []

    async def scale_and_step(*arguments):
        # The next steps' groups are being collected meanwhile.
        update, _ = await asyncio.gather(step(*arguments), async_hive.scale(**sizes.pop(0) if sizes else {}))
        engines = async_hive.deployment.engines.members
        observed_states.append(
            (len(async_hive.deployment.agents.members), [(await e.actor.get_stats()).flops > 0 for e in engines])
        )
        return update

    monkeypatch.setattr(learners, "run_lmpo_step", scale_and_step)
    rows = run_lmpo_steps(hive, learners, 8, {"lmpo.max_lag": 1})
    assert (3, [True, True]) in observed_states and observed_states[-1] == (1, [True])
    assert all(len(row["task_ids"]) == row["groups_with_signal"] == 2 for row in rows)


def test_two_learners_match_single_learner_update_and_listen_on_loopback(hive, learners):
    async_hive = hive.running
    groups = [
        Group(task.id, 0, 1.0, tuple(Sample(e.trajectory.reward, tuple(t.completion for t in e.turns)) for e in group))
        for task, group in zip(HASH_REWARD_TASKS, hive.collect(HASH_REWARD_TASKS), strict=True)
    ]
    run_lmpo_steps(hive, learners, 1)

    def load_tensors(name):
        return safetensors.numpy.load_file(async_hive.run_directory.checkpoints / name)

    initial_weights = load_tensors(format_composer_filename(async_hive.versions.progress.latest))
    single_result = train_on_groups(hive, learners, groups)
    assert train_on_groups(hive, learners, groups).digest == single_result.digest, "a retried step differs"
    single_state = load_tensors(single_result.checkpoint)
    weights = load_tensors(format_composer_filename(single_result.digest))

    placements = async_hive.deployment.placements
    deployment = dataclasses.replace(
        async_hive.deployment, placements=dataclasses.replace(placements, learners=placements.learners * 2)
    )
    with Learners(deployment, async_hive.versions) as pair:
        pair_result = train_on_groups(hive, pair, groups)
        processes = find_processes(psutil.Process(), "ray::LearnerActor")
        listening_ips = [
            [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"] for process in processes
        ]
    assert len(listening_ips) == 3 and sum(map(len, listening_ips)) >= 6
    assert all(is_loopback(ip) for ips in listening_ips for ip in ips)

    assert pair_result.metrics[0].tokens == single_result.metrics[0].tokens > 0
    assert pair_result.metrics[0].gradient_norm == pytest.approx(single_result.metrics[0].gradient_norm, rel=1e-4)
    pair_state = load_tensors(pair_result.checkpoint)
    pair_weights = load_tensors(format_composer_filename(pair_result.digest))
    for name in (name for name in single_state if name.endswith("/exp_avg")):
        np.testing.assert_allclose(pair_state[name], single_state[name], atol=1e-6, rtol=1e-3)
    update_norm, difference_norm = (
        sum(np.square(weights[n] - other[n]).sum() for n in weights) ** 0.5 for other in (initial_weights, pair_weights)
    )
    assert difference_norm < 0.01 * update_norm


def test_resent_learner_calls_take_effect_once(hive, learners):
    episodes = hive.collect(HASH_REWARD_TASKS[:1])[0]
    samples = tuple(Sample(e.trajectory.reward, tuple(turn.completion for turn in e.turns)) for e in episodes)
    group = Group("task", 0, 1.0, samples)
    expected = train_on_groups(hive, learners, [group])
    (learner,), start_checkpoint = learners._actors, hive.running.versions.find_start_checkpoint()
    for _ in range(2):
        lost_group = GroupReference("removed actor", "queue", 1)
        assert hive.wait(learner.add_groups("call", start_checkpoint, {0: group, 1: lost_group, 2: group})) == 1
    first, second = (hive.wait(learner.finish_lmpo_step("call", start_checkpoint, 1)) for _ in range(2))
    assert first == second and (first.digest, first.metrics[0].tokens) == (expected.digest, expected.metrics[0].tokens)


@pytest.mark.parametrize("team", ["autogen", "dylan"])
def test_recorded_episode_replays_from_every_turn_with_the_same_tokens(hive, team):
    task = HashRewardTask("replayed")
    episode = hive.collect([task], overrides={"team.name": team, "seed": 7})[0][1]
    expected_ids = [turn.completion.reply_ids for turn in episode.turns]
    assert len(set(expected_ids)) > 1 and episode.turns[0].sampling.temperature == 1

    async def replay_all():
        return await asyncio.gather(*(hive.running.replay(task, episode, n) for n in range(len(episode.turns) + 1)))

    for replayed in hive.wait(replay_all()):
        assert [turn.completion.reply_ids for turn in replayed.turns] == expected_ids
        assert replayed.trajectory == episode.trajectory

    # Recorded turns are taken as they are, and later ones read them.
    edited_turn = dataclasses.replace(
        episode.turns[0], completion=dataclasses.replace(episode.turns[0].completion, text="edited")
    )
    edited = hive.replay(task, dataclasses.replace(episode, turns=(edited_turn, *episode.turns[1:])), 1)
    assert edited.trajectory.turns[0].reply == "edited"
    assert [turn.completion.prompt for turn in edited.turns] != [turn.completion.prompt for turn in episode.turns]


def test_training_group_that_runs_again_stores_nothing_twice(hive):
    async_hive = hive.running
    (spec,) = make_training_specs(async_hive)

    def run_group_and_count_entries(number):
        job = async_hive.population.run_job(
            collect_training_group, spec, HashRewardTask("twice"), 2, "queue", number, 0
        )
        hive.wait(job)
        return hive.wait(async_hive.deployment.bank.get_stats()).entry_count

    first_count, second_count, count_after_rerun = map(run_group_and_count_entries, (0, 1, 0))
    assert first_count + 1 == second_count == count_after_rerun
