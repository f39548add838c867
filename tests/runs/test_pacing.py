"""The training loop over a real bank and real files, with fake agents and learners."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from latenthive.actors.checkpoints import Checkpoints, format_composer_filename, format_learner_filename
from latenthive.actors.group_outbox import GroupOutbox
from latenthive.actors.learner_actor import TrainStepResult
from latenthive.actors.lmpo.metrics import StepMetrics
from latenthive.actors.tasks.questions import Question
from latenthive.cluster.config import load_config
from latenthive.cluster.run_context import RunContext
from latenthive.cluster.storage.metrics_log import ignore_status, read_metrics
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.training.composer_registry import RECENT_VERSION_COUNT, ComposerRegistry
from latenthive.cluster.training.learners import Learners
from latenthive.cluster.training.lmpo import run_lmpo
from latenthive.cluster.training.warm_start import has_converged
from latenthive.memory_hierarchy.bank.admin.local import open_local_bank
from latenthive.memory_hierarchy.bank.manifest import open_manifest
from latenthive.memory_hierarchy.bank.settings import BankSettings
from latenthive.protocols.episode_records import Episode
from latenthive.protocols.errors import ServiceError
from latenthive.protocols.trajectories import Trajectory
from latenthive.protocols.versions import CausalToken

TASKS = [Question(f"thing {number}", "x") for number in range(20)]
VALIDATION_TASKS = [Question("held out", "x")]
GROUPS_PER_STEP = 2


class InjectedCrashError(Exception):
    pass


class FakeCluster(Learners):
    """Fakes the deployment, population and learners. A composer's digest is the count of steps that trained it."""

    capacity, count, token = 8, 1, CausalToken()
    engines = SimpleNamespace(members=[None])

    def __init__(self, run_directory, bank, compute_reward=lambda step: step, slow_tasks=(), crash_at=None):
        self.run_directory = run_directory
        self.bank = bank
        self.compute_reward = compute_reward
        self.slow_tasks = slow_tasks
        self.crash_at = crash_at
        self.checkpoints = Checkpoints(run_directory.checkpoints)
        self.composers = self.memory = self
        self.outbox, self.lost_numbers = GroupOutbox("actor"), set()
        self.crash_point_count = 0
        self.started_task_ids, self.lags, self.sampler_steps = [], [], {}
        self.learner_enabled = asyncio.Event()
        self.learner_enabled.set()

    async def open(self):
        self.versions = await ComposerRegistry.open(self, self.run_directory)
        await self.versions.publish()
        super().__init__(self, self.versions)
        return self

    async def train(self, **settings):
        settings = {"steps": 10, "groups_per_step": GROUPS_PER_STEP, "group_size": 1, "validate_every": 2, **settings}
        config = load_config(overrides={"lmpo": settings, "memory.grow": False})
        await run_lmpo(
            RunContext(config, self.run_directory, self, self, self, self.versions, ignore_status),
            self,
            TASKS,
            VALIDATION_TASKS,
        )

    async def check_crash_point(self):
        self.crash_point_count += 1
        if self.crash_at is not None and self.crash_point_count >= self.crash_at:
            raise InjectedCrashError
        await asyncio.sleep(0)

    broadcast_version = check_crash_point

    async def get_hit_rate(self):
        await self.check_crash_point()
        return 0.0

    async def load_checkpoint(self, digest):
        if digest is None:
            await self.checkpoints.put(format_composer_filename("0"), b"")
        await self.checkpoints.get(format_composer_filename(digest or "0"))
        return digest or "0"

    async def run_episode(self, task, spec):
        await self.check_crash_point()
        await self.checkpoints.get(format_composer_filename(spec.composer.digest))
        reward = self.compute_reward(int(spec.composer.digest))
        return Episode(Trajectory(task.id, task.question, "x", reward, False), (), 0, 0.0)

    async def run_group(self, task, spec, size, first_sample):
        self.started_task_ids.append(task.id)
        await asyncio.sleep(0.03 if task in self.slow_tasks else 0.003)
        self.sampler_steps[spec.composer.number] = int(spec.composer.digest)
        return [await self.run_episode(task, spec)]

    async def run_job(self, job, spec, task, *arguments):
        runner = SimpleNamespace(
            spec=spec,
            outbox=self.outbox,
            run_episode=lambda task: self.run_episode(task, spec),
            run_group=lambda task, size, first_sample: self.run_group(task, spec, size, first_sample),
        )
        return await job(runner, task, *arguments)

    async def run_lmpo_step(self, get_groups, group_count, step):
        groups = []
        for index in range(group_count):
            reference = (await get_groups(range(index, index + 1), None))[index]
            if reference.number in self.lost_numbers:
                reference = (await get_groups(range(index, index + 1), index))[index]
            groups.append(self.outbox.get(reference))
        await self.learner_enabled.wait()
        await self.check_crash_point()
        progress = self.versions.progress
        previous_contents = await self.checkpoints.get(progress.checkpoint) if progress.checkpoint else b""
        self.lags += [progress.lmpo_steps - self.sampler_steps[group.composer_version] for group in groups]
        digest = str(progress.lmpo_steps + 1)
        name = format_learner_filename(digest, progress.lmpo_steps + 1)
        await self.checkpoints.put(format_composer_filename(digest), b"")
        await self.checkpoints.put(name, previous_contents + "".join(f"{group.task_id}\n" for group in groups).encode())
        await self.check_crash_point()
        return TrainStepResult(digest, name, (StepMetrics(0.0, 1, 1.0, 0.0),))

    def read_trained_task_ids(self):
        """The task ids that the committed checkpoint was trained on."""
        return (self.run_directory.checkpoints / self.versions.progress.checkpoint).read_text().split()


@pytest.fixture
async def open_cluster(tmp_path):
    """Returns a function that reopens the run `name`, as a newly started driver does."""
    banks, settings = {}, BankSettings(shards=1)
    async with contextlib.AsyncExitStack() as stack:

        async def open_fake_cluster(name="run", **options):
            run_directory = RunDirectory(tmp_path / name)
            if name not in banks:
                open_manifest(run_directory.bank, "none", 4, settings)
                banks[name] = await stack.enter_async_context(open_local_bank(run_directory.bank, settings))
            return await FakeCluster(run_directory, banks[name], **options).open()

        yield open_fake_cluster


@pytest.mark.parametrize("max_lag", [0, 2])
async def test_slow_tasks_train_once_each_within_max_lag(open_cluster, max_lag):
    run = await open_cluster(slow_tasks=TASKS[::5])
    await run.train(max_lag=max_lag)
    assert Counter(run.read_trained_task_ids()) == Counter(run.started_task_ids) == Counter(task.id for task in TASKS)
    assert max(run.lags) == max_lag
    assert [row["lag"] for row in read_metrics(run.run_directory.metrics) if row["stage"] == "lmpo"] == run.lags[
        ::GROUPS_PER_STEP
    ]


async def test_resume_after_any_crash_point_matches_uninterrupted_run(open_cluster):
    uninterrupted_run = await open_cluster("uninterrupted")
    await uninterrupted_run.train(steps=4)
    assert uninterrupted_run.crash_point_count > 20
    for crash_point in range(1, uninterrupted_run.crash_point_count + 1):
        with pytest.raises(InjectedCrashError):
            await (await open_cluster(f"crash-{crash_point}", crash_at=crash_point)).train(steps=4)
        resumed_run = await open_cluster(f"crash-{crash_point}")
        await resumed_run.train(steps=4)
        assert resumed_run.read_trained_task_ids() == uninterrupted_run.read_trained_task_ids()
        assert max(resumed_run.lags, default=0) <= 2
        assert (await resumed_run.bank.get_composer_version()).digest == resumed_run.versions.progress.current == "4"


async def test_resume_with_more_groups_per_step_skips_no_task(open_cluster):
    await (await open_cluster()).train(steps=4)
    resumed_run = await open_cluster()
    await resumed_run.train(steps=7, groups_per_step=4)
    assert sorted(resumed_run.read_trained_task_ids()) == sorted(task.id for task in TASKS)


async def test_paused_learner_bounds_started_groups_after_resume(open_cluster):
    await (await open_cluster()).train(steps=30)
    resumed_run = await open_cluster()
    assert resumed_run.versions.current.number == 30
    resumed_run.learner_enabled.clear()
    training_task = asyncio.create_task(resumed_run.train(steps=60, max_lag=2))
    while len(resumed_run.started_task_ids) < 3 * GROUPS_PER_STEP:
        await asyncio.wait([training_task], timeout=0.01)
    await asyncio.wait([training_task], timeout=0.2)
    assert len(resumed_run.started_task_ids) == 3 * GROUPS_PER_STEP
    resumed_run.learner_enabled.set()
    await training_task
    assert max(resumed_run.lags) == 2


@pytest.mark.parametrize("peak_step", [0, 4])
async def test_reward_collapse_republishes_best_composer_with_higher_version(open_cluster, peak_step):
    def compute_reward(step):
        return 0.5 + step / 100 if step <= peak_step else 0.0

    run = await open_cluster(compute_reward=compute_reward)
    await run.train(steps=30)
    published_version = await run.bank.get_composer_version()
    assert (published_version.digest, published_version.number) == (str(peak_step), 31)
    assert len(list(run.run_directory.checkpoints.iterdir())) <= RECENT_VERSION_COUNT + 4

    reopened_run = await open_cluster(compute_reward=compute_reward)
    assert reopened_run.versions.current == published_version
    await reopened_run.train(steps=32)
    assert len(reopened_run.read_trained_task_ids()) == 32 * GROUPS_PER_STEP and max(reopened_run.lags) <= 2
    assert (await reopened_run.bank.get_composer_version()).digest == str(peak_step)


async def test_superseded_learner_cannot_publish(open_cluster):
    old_run = await open_cluster()
    await old_run.train(steps=2)
    new_run = await open_cluster()
    with pytest.raises(ServiceError, match="superseded"):
        await old_run.versions.publish("1")
    assert await new_run.bank.get_composer_version() == new_run.versions.current == old_run.versions.current


@pytest.mark.parametrize(
    ("losses", "loss_threshold", "expected"),
    [
        ([], 0.01, False),
        ([1.0] * 20 + [0.001] * 20, 0.01, True),
        ([1.0] * 20 + [0.001] * 21, 0.01, False),
        ([1.0] * 21 + [0.001] * 19, 0.01, False),
        ([1.0] * 5 + [0.001] * 20, 0.01, True),
        ([0.001] * 15, 0.01, False),
        ([0.0] * 20, 0, False),
    ],
)
def test_warm_start_converges_only_after_full_window_of_low_losses(losses, loss_threshold, expected):
    assert has_converged(losses, loss_threshold) == expected


async def test_final_candidates_are_compared_on_same_bank_version(open_cluster):
    run = await open_cluster()
    train_step = run.run_lmpo_step

    async def grow_bank_and_train(get_groups, group_count, step):
        await run.bank.grant(f"agent:{step}")
        return await train_step(get_groups, group_count, step)

    # Each step makes the composer a little worse, and the bank much better.
    run.compute_reward = lambda step: 0.1 + 0.05 * run.versions.progress.lmpo_steps - 0.01 * step
    run.run_lmpo_step = grow_bank_and_train
    await run.train()
    assert (run.versions.progress.best.step, run.versions.current.digest) == (0, "0")


@pytest.mark.parametrize(("first_reward", "expected_step"), [(1.0, 0), (0.0, 10)])
async def test_earlier_candidate_is_first_scored_on_tasks_that_last_candidate_fails(
    open_cluster, first_reward, expected_step, monkeypatch
):
    run, episode_counts = await open_cluster(), Counter()
    monkeypatch.setitem(globals(), "VALIDATION_TASKS", [Question(f"held out {number}", "x") for number in range(4)])

    async def play(task, spec):
        episode_counts[spec.composer.digest] += 1
        reward = 1.0 if task.question != "held out 0" else first_reward * (spec.composer.digest == "0")
        return Episode(Trajectory(task.id, task.question, "x", reward, False), (), 0, 0.0)

    async def skip_group(*_, **__):
        return []

    run.run_episode, run.run_group, run.sampler_steps = play, skip_group, Counter()
    await run.train()
    assert (run.versions.progress.best.step, episode_counts["0"]) == (expected_step, 4 + 1 + 4 * bool(first_reward))


async def test_lost_groups_run_again_with_their_own_composer_and_train_once(open_cluster):
    run = await open_cluster()
    run.lost_numbers = {1, 6, 7}
    await run.train(max_lag=2)
    assert sorted(run.read_trained_task_ids()) == sorted(task.id for task in TASKS)
    assert len(run.started_task_ids) == len(TASKS) + 3 and max(run.lags) == 2
    assert len(run.outbox._groups) <= 3 * GROUPS_PER_STEP
