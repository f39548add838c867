"""Open episodes, their limits and group pacing, with a fake learner that records its input."""

import asyncio
import contextlib
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from latenthive.actors.lmpo.metrics import StepMetrics
from latenthive.actors.runtime.concurrency import cancel_and_wait
from latenthive.cluster import Config
from latenthive.cluster.server.episodes import EpisodeRegistry
from latenthive.cluster.server.errors import ApiError
from latenthive.cluster.server.keys import ApiKey
from latenthive.cluster.server.requests import RequestLabels, RewardRequest
from latenthive.cluster.server.served_queue import ServedGroupQueue
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.training.loop import run_training_loop
from latenthive.cluster.training.progress import Progress
from latenthive.protocols.access import Principal
from latenthive.protocols.episode_records import Spoken
from latenthive.protocols.errors import ServiceError
from latenthive.protocols.generation import Completion, Prompt, Sampling
from latenthive.protocols.latents import ComposerVersion
from latenthive.protocols.versions import CausalToken

KEY, NON_TRAINING_KEY = ApiKey(Principal("a"), "default", True), ApiKey(Principal("b"), "default", False)
TURN_RESULT = Spoken(Completion(Prompt((1,)), "reply", (2,), (0.0,), "stop"), None, CausalToken(), 0, Sampling(1))


class FakeTrainingStack:
    """Fakes the composer registry, the learners and the bank. The composer number equals the step count."""

    claim_training = staticmethod(contextlib.nullcontext)
    count = 1

    def __init__(self, directory, overrides):
        config = Config().override({"lmpo.group_size": 2, "lmpo.groups_per_step": 2} | overrides)
        self.progress = Progress(served_steps=40)
        self.pin_count, self.trained_groups, self.stored_trajectories, self.should_fail = 0, [], [], False
        context = SimpleNamespace(config=config, run_directory=RunDirectory(directory), versions=self)
        self.group_queue = ServedGroupQueue(context, is_training_enabled=True)
        self.group_queue.load_groups()
        self.episodes = EpisodeRegistry(config.serve, config.lmpo.group_size, self.group_queue, self.store_trajectory)
        self.training_task = asyncio.create_task(run_training_loop(context, self, self.group_queue))

    @property
    def current(self):
        return ComposerVersion(self.progress.served_steps, "digest")

    @contextlib.contextmanager
    def pin_version(self):
        self.pin_count += 1
        yield self.current
        self.pin_count -= 1

    def get_version_number(self, digest):
        return self.current.number + 1

    async def run_lmpo_step(self, get_groups, group_count, step):
        groups = [(await get_groups(range(index, index + 1), None))[index] for index in range(group_count)]
        await asyncio.sleep(0.001)
        if self.should_fail:
            raise ServiceError("The learner is lost.")
        self.trained_groups += [(group, self.progress.served_steps - group.composer_version) for group in groups]
        return SimpleNamespace(digest="digest", metrics=(StepMetrics(0.0, 0, 0.0, 0.0),))

    async def commit_step(self, update, **changes):
        self.progress = self.progress.model_copy(update=changes)

    async def store_trajectory(self, key, namespace, trajectory, sources):
        await asyncio.sleep(0)
        if self.should_fail:
            raise ServiceError("A shard is lost.")
        self.stored_trajectories.append(trajectory)

    async def run_turn(self, episode, group="", key=KEY, size=None):
        labels = RequestLabels(episode=episode, group=group, group_size=size)
        async with self.episodes.enter_episode(key, labels, f"task {group}", 1.0) as open_episode:
            self.episodes.record_turn(open_episode, "assistant", TURN_RESULT)

    async def post_reward(self, episode, key=KEY):
        await self.episodes.apply_reward(key, episode, RewardRequest(reward=1, success=True))

    async def run_episode(self, episode, group, delay_seconds=0.0, **options):
        await self.run_turn(episode, group, **options)
        await asyncio.sleep(delay_seconds)
        await self.post_reward(episode, options.get("key", KEY))

    async def wait_until_trained(self):
        async with asyncio.timeout(30):
            while self.group_queue.slots:
                await asyncio.sleep(0.001)


@pytest.fixture
async def make_stack(tmp_path):
    stacks = []
    yield lambda overrides=(): stacks.append(FakeTrainingStack(tmp_path, dict(overrides))) or stacks[-1]
    await cancel_and_wait(stack.training_task for stack in stacks)


@pytest.mark.parametrize("max_lag", [0, 2])
async def test_slow_groups_train_once_within_max_lag(make_stack, max_lag):
    stack, rng = make_stack({"lmpo.max_lag": max_lag}), random.Random(0)
    delays = [0.02 if rng.random() < 0.2 else 0.002 for _ in range(40)]
    await asyncio.gather(
        *(stack.run_episode(f"{g}-{n}", f"g{g}", delay) for g, delay in enumerate(delays) for n in range(2))
    )
    await stack.wait_until_trained()
    assert (
        set(Counter(group.task_id for group, _ in stack.trained_groups).values()) == {1}
        and len(stack.trained_groups) == 40
    )
    assert max(lag for _, lag in stack.trained_groups) == max_lag
    assert stack.pin_count == 0 and stack.episodes.count_open_items(KEY) == (0, 0)


async def test_full_queue_returns_429_only_for_new_training_groups(make_stack):
    stack = make_stack({"lmpo.max_lag": 0, "serve.pace_seconds": 0.01})
    await stack.run_turn("a0", "a")
    await stack.run_turn("b0", "b")
    with pytest.raises(ApiError, match="max_lag") as error_info:
        await stack.run_turn("c0", "c")
    assert error_info.value.status == 429
    await stack.run_turn("a1", "a")
    await stack.run_turn("no group")
    for n in range(2):
        await stack.run_episode(f"c{n}", "c", key=NON_TRAINING_KEY)
    assert len(stack.group_queue.slots) == 2 and len(stack.stored_trajectories) == 2


async def test_group_completes_at_its_size_once_no_episode_is_open(make_stack):
    stack = make_stack({"lmpo.groups_per_step": 1})
    await stack.run_turn("late", "g", size=3)
    for n in range(3):
        await stack.run_episode(f"e{n}", "g")
    assert stack.episodes.count_open_items(KEY) == (1, 1)
    await stack.post_reward("late")
    await stack.wait_until_trained()
    assert [len(group.samples) for group, _ in stack.trained_groups] == [4]


async def test_idle_state_expires_and_partial_group_trains(make_stack):
    stack = make_stack({"lmpo.max_lag": 2, "lmpo.groups_per_step": 1, "serve.episode_seconds": 1e-9})
    await stack.run_turn("abandoned", "empty")
    await stack.run_turn("lost", "partial")
    await stack.run_episode("e0", "partial")
    await stack.run_episode("e1", "partial")
    await stack.run_episode("only", "single")
    stack.episodes.expire_idle_items()
    await stack.wait_until_trained()
    assert [len(group.samples) for group, _ in stack.trained_groups] == [2]
    assert stack.pin_count == 0 and stack.episodes.count_open_items(KEY) == (0, 0)
    with pytest.raises(ApiError, match="expired"):
        await stack.post_reward("lost")


async def test_open_episode_memory_is_limited_per_key(make_stack):
    stack = make_stack({"serve.episode_megabytes": 0.1})
    with pytest.raises(ApiError, match="episode_megabytes"):
        for n in range(100):
            await stack.run_turn(f"e{n}")
    await stack.run_turn("e0", key=NON_TRAINING_KEY)
    await stack.post_reward("e0")
    await stack.run_turn("another")


async def test_reward_is_idempotent_and_retryable_after_failure(make_stack):
    stack = make_stack()
    await stack.run_turn("e")
    stack.should_fail = True
    with pytest.raises(ServiceError):
        await stack.post_reward("e")
    stack.should_fail = False
    await asyncio.gather(stack.post_reward("e"), stack.post_reward("e"))
    assert len(stack.stored_trajectories) == 1


async def test_training_continues_after_failed_step(make_stack):
    stack = make_stack({"lmpo.groups_per_step": 1})
    for group, should_fail in (("a", True), ("b", False)):
        for n in range(2):
            await stack.run_episode(f"{group}{n}", group)
        stack.should_fail = should_fail
        await stack.wait_until_trained()
        stack.should_fail = False
        assert stack.group_queue.last_error == ("The learner is lost." if should_fail else None)
    assert len(stack.trained_groups) == 1


async def test_rewarded_groups_survive_restart_and_train_once(make_stack):
    first_stack = make_stack({"lmpo.groups_per_step": 3})
    for episode in ("a0", "a1", "b0", "b1", "single0"):
        await first_stack.run_episode(episode, episode[:-1])
    restarted_stack = make_stack()
    await restarted_stack.wait_until_trained()
    assert not first_stack.trained_groups
    assert [(len(group.samples), lag) for group, lag in restarted_stack.trained_groups] == [(2, 0), (2, 0)]
    assert restarted_stack.trained_groups[0][0].samples[0].completions[0].reply_ids == TURN_RESULT.completion.reply_ids
    assert not make_stack().group_queue.slots
