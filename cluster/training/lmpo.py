"""LMPO on groups that the agents collect meanwhile. The driver issues group numbers, and never sees a turn."""

import asyncio
import itertools
import logging
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ...actors.episode_runner import EpisodeRunner, RolloutSpec
from ...actors.group_outbox import GroupReference
from ...actors.runtime.concurrency import cancel_and_wait, gather_or_cancel
from ...actors.tasks.base import Task
from ...protocols.episode_records import Episode
from ...protocols.rollouts import Group, Sample
from ..run_context import RunContext
from ..storage.metrics_log import Status
from ..task_skipping import TaskSkipper
from .epochs import iterate_epochs
from .group_queue import GroupQueue, QueuedGroup, QueueSlot
from .learners import Learners
from .loop import run_training_loop
from .validation import Validation

_HIT_RATE_INTERVAL_SECONDS = 2.0
"""The cumulative hit rate costs one call per agent actor, so steps within this interval share one reading."""


async def run_lmpo(
    context: RunContext, learners: Learners, tasks: Sequence[Task], validation_tasks: Sequence[Task]
) -> None:
    settings, registry = context.config.lmpo, context.versions
    completed_steps = registry.progress.lmpo_steps - registry.progress.lmpo_offset
    if not (settings.steps or completed_steps):
        return
    if completed_steps < settings.steps and registry.progress.latest:
        await registry.switch_composer(registry.progress.latest)
    context.on_status(Status("LMPO", min(completed_steps, settings.steps), settings.steps))
    _warn_if_engines_idle(context)
    async with Validation(context, validation_tasks) as validation:
        queue = _CollectedGroups(context, tasks, validation)
        try:
            queue.issue_groups()
            await run_training_loop(context, learners, queue)
        finally:
            await queue.close()


def make_training_specs(context: RunContext) -> list[RolloutSpec]:
    """They skip repeated writes: a group that runs again after a failure must not store its trajectories twice."""
    specs = context.make_rollout_specs(context.versions.current, context.config.lmpo.temperature)
    return [replace(spec, on_repeat="skip") for spec in specs]


def _warn_if_engines_idle(context: RunContext) -> None:
    settings, engine_count = context.config.lmpo, len(context.deployment.engines.members)
    group_count = (settings.max_lag + 1) * settings.groups_per_step
    if engine_count > 1 and 2 * group_count * settings.group_size <= context.population.capacity:
        logging.getLogger(__name__).warning(
            "Training keeps at most %d episodes in flight, and the %d engines hold %d. "
            "Raise lmpo.groups_per_step or lmpo.max_lag to fill them.",
            *(group_count * settings.group_size, engine_count, context.population.capacity),
        )


@dataclass(eq=False)
class _CollectedSlot(QueueSlot):
    number: int
    task: Task
    spec: RolloutSpec
    pin: ExitStack
    """Keeps the composer's weights until the step commits, since a lost group runs again."""
    start_time: float
    seconds: float = 0.0


class _CollectedGroups(GroupQueue[_CollectedSlot]):
    stage = "lmpo"

    def __init__(self, context: RunContext, tasks: Sequence[Task], validation: Validation) -> None:
        settings, progress = context.config.lmpo, context.versions.progress
        super().__init__(settings, progress.lmpo_steps, -progress.lmpo_offset)
        self._context = context
        self._settings = settings
        self._validation = validation
        self._hit_rate, self._hit_rate_expiry = 0.0, 0.0
        self._id = uuid.uuid4().hex
        self._first_step, self._end_step = self.step, progress.lmpo_offset + settings.steps
        tasks_in_order = iterate_epochs(tasks, ("lmpo", context.config.seed), progress.groups)
        group_count = max(0, self._end_step - self.step) * self.groups_per_step
        self._numbered_tasks = itertools.islice(enumerate(tasks_in_order, progress.groups), group_count)

    def issue_groups(self) -> None:
        registry, loop = self._context.versions, asyncio.get_running_loop()
        specs = make_training_specs(self._context)
        for number, task in itertools.islice(self._numbered_tasks, self.capacity - len(self.slots)):
            pin, spec = ExitStack(), specs[number % len(specs)]
            pin.enter_context(registry.pin_version())
            slot = _CollectedSlot(
                self.step, task.id, loop.create_future(), number, task, spec, pin, time.perf_counter()
            )
            self.slots.append(slot)
            self.reissue_group(len(self.slots) - 1)

    def reissue_group(self, index: int) -> None:
        slot = self.slots[index]
        slot.result = asyncio.create_task(self._collect_group(slot))
        slot.result.add_done_callback(self.notify_waiters)

    def has_next_step(self) -> bool:
        return self.step < self._end_step

    async def collect_metrics(self, slots: Sequence[_CollectedSlot], elapsed_seconds: float) -> dict[str, Any]:
        rollout_count = (self.step + 1 - self._first_step) * self.groups_per_step * self._settings.group_size
        composer = slots[0].spec.composer
        if elapsed_seconds >= self._hit_rate_expiry or self.step + 1 == self._end_step:
            self._hit_rate = await self._context.population.get_hit_rate()
            self._hit_rate_expiry = elapsed_seconds + _HIT_RATE_INTERVAL_SECONDS
        return {
            "sampler": composer and composer.digest,
            "collect_seconds": max(slot.seconds for slot in slots),
            "rollouts_per_second": rollout_count / elapsed_seconds,
            "hit_rate": self._hit_rate,
        }

    def get_progress_changes(self, slots: Sequence[_CollectedSlot]) -> dict[str, Any]:
        return {"lmpo_steps": self.step + 1, "groups": slots[-1].number + 1}

    async def finish_step(self, slots: Sequence[_CollectedSlot], row: dict[str, Any]) -> None:
        for slot in slots:
            slot.pin.close()
        note = "reward {mean_reward:.2f} lag {lag} {rollouts_per_second:.1f}/s hits {hit_rate:.0%}".format(**row)
        self._context.on_status(Status("LMPO", self.step + self.schedule_offset, self._settings.steps, note))
        if self.step % self._settings.validate_every == 0:
            await self._validation.start_scoring()
        self.issue_groups()

    async def close(self) -> None:
        await cancel_and_wait(slot.result for slot in self.slots)
        for slot in self.slots:
            slot.pin.close()

    async def _collect_group(self, slot: _CollectedSlot) -> QueuedGroup:
        arguments = self._settings.group_size, self._id, slot.number, self._context.versions.progress.groups
        job = self._context.population.run_job(collect_training_group, slot.spec, slot.task, *arguments)
        reference = await TaskSkipper().run(slot.task, job)
        slot.seconds = time.perf_counter() - slot.start_time
        return reference


async def collect_training_group(
    runner: EpisodeRunner, task: Task, group_size: int, queue_id: str, number: int, committed_count: int
) -> GroupReference:
    """Runs in an agent actor, which keeps the group for the learner."""
    spec = runner.spec
    assert spec.composer is not None
    # Numbering samples across the whole run gives a task new seeds in each epoch.
    episodes = await runner.run_group(task, group_size, first_sample=number * group_size)
    if spec.memory.grow:
        await gather_or_cancel(runner.store_episode(episode) for episode in _select_episodes_to_store(episodes))
    samples = tuple(
        Sample(episode.trajectory.reward, tuple(turn.completion for turn in episode.turns)).strip_for_training()
        for episode in episodes
    )
    group = Group(task.id, spec.composer.number, spec.sampling.temperature, samples)
    return runner.outbox.put(queue_id, number, group, committed_count)


def _select_episodes_to_store(episodes: Sequence[Episode]) -> list[Episode]:
    """Searches see one trajectory per task and outcome, so this selects the best success and the best failure.

    Among equal rewards the most probable episode is best: it has the fewest errors that a later turn had to correct.
    """

    def get_sort_key(episode: Episode) -> tuple[float, float]:
        return episode.trajectory.reward, sum(sum(turn.completion.logprobs) for turn in episode.turns)

    return list({episode.trajectory.success: episode for episode in sorted(episodes, key=get_sort_key)}.values())
