"""Manages the learner actors as a group. If one is lost, all restart from the last committed step."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from ...actors.episode_runner import AGENT_TIMEOUT_FACTOR
from ...actors.learner_actor import LearnerActor, TrainStepResult
from ...actors.runtime.concurrency import gather_or_cancel
from ...actors.runtime.rpc import LostError, spawn_actor, stop_actor, wait_until_ready
from ...protocols.errors import ServiceError
from ...protocols.rollouts import Example
from ..deployment.deployment import Deployment
from .composer_registry import ComposerRegistry
from .group_queue import QueuedGroup

MAX_ATTEMPTS = 5
"""Per step. Only LostError is retried: an error that a learner raised would recur."""

GetGroups = Callable[[range, int | None], Awaitable[dict[int, QueuedGroup]]]
"""Waits for the first of a step's groups at these indices, and returns it with those after it that are ready.

The second argument is the index of a group whose reference turned out to be lost.
"""
_Train = Callable[[str], Awaitable[list[TrainStepResult]]]
"""One attempt on all ranks, given an id that makes a resent call recognisable."""


class Learners:
    def __init__(self, deployment: Deployment, registry: ComposerRegistry) -> None:
        self._deployment = deployment
        self._registry = registry
        self._actors: list[LearnerActor] = []

    @property
    def count(self) -> int:
        return len(self._deployment.placements.learners)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_actors()

    async def run_warm_start_steps(
        self, batches: Sequence[Sequence[Example]], replies: Sequence[str]
    ) -> TrainStepResult:
        start_checkpoint, progress = self._registry.find_start_checkpoint(), self._registry.progress
        step = progress.warm_steps - progress.warm_offset

        async def train(call_id: str) -> list[TrainStepResult]:
            arguments = call_id, start_checkpoint, batches, step, replies
            return await gather_or_cancel(actor.run_warm_start_steps(*arguments) for actor in self._actors)

        return await self._run_with_retries(train)

    async def run_drafter_steps(self, batches: Sequence[Sequence[Example]], step_count: int) -> TrainStepResult:
        start_checkpoint, step = self._registry.find_start_checkpoint(), self._registry.progress.drafter_steps

        async def train(call_id: str) -> list[TrainStepResult]:
            arguments = call_id, start_checkpoint, batches, step, step_count
            return await gather_or_cancel(actor.run_drafter_steps(*arguments) for actor in self._actors)

        return await self._run_with_retries(train)

    async def run_lmpo_step(self, get_groups: GetGroups, group_count: int, step: int) -> TrainStepResult:
        """Trains the current composer on groups as they arrive. `step` sets the learning rate.

        Rank r accumulates the groups r, r + `count`, ... in that order, so the update does not depend on timing.
        """
        start_checkpoint = self._registry.find_start_checkpoint()

        async def feed_rank(call_id: str, rank: int) -> None:
            indices, lost_index = range(rank, group_count, self.count), None
            while indices:
                ready_groups = await get_groups(indices, lost_index)
                groups = {index: group for index, group in ready_groups.items() if group}
                lost_index = await self._actors[rank].add_groups(call_id, start_checkpoint, groups)
                indices = indices[len(ready_groups) if lost_index is None else indices.index(lost_index) :]

        async def train(call_id: str) -> list[TrainStepResult]:
            await gather_or_cancel(feed_rank(call_id, rank) for rank in range(self.count))
            return await gather_or_cancel(
                actor.finish_lmpo_step(call_id, start_checkpoint, step) for actor in self._actors
            )

        return await self._run_with_retries(train)

    async def commit_step(self, result: TrainStepResult, **changes: Any) -> None:
        """Commits the step of `result`, and publishes its composer."""
        # Other training clears before_serving, because a rollback would undo that training too.
        changes = {"before_serving": None} | changes
        self._registry.commit_progress(
            checkpoint=result.checkpoint, latest=result.digest, current=result.digest, **changes
        )
        await self._registry.publish(result.digest)
        await self._registry.prune_checkpoints()

    async def _run_with_retries(self, train: _Train) -> TrainStepResult:
        for _ in range(MAX_ATTEMPTS - 1):
            with contextlib.suppress(LostError):
                return await self._run_attempt(train)
        return await self._run_attempt(train)

    async def _run_attempt(self, train: _Train) -> TrainStepResult:
        try:
            try:
                if not self._actors:
                    await self.start_actors()
                return (await train(uuid.uuid4().hex))[0]
            except ServiceError as error:
                if len(self._actors) > 1 and not isinstance(error, LostError):
                    # Another rank's crash can cause this ServiceError. Probe all learners to raise LostError.
                    await gather_or_cancel(map(wait_until_ready, self._actors))
                raise
        except BaseException:
            self._stop_actors()
            raise

    async def start_actors(self) -> None:
        config, checkpoints = self._deployment.config, self._deployment.checkpoints
        settings = config.model, config.composer, config.warm_start, config.lmpo, config.seed
        timeout = config.cluster.deadline
        agent_timeout = AGENT_TIMEOUT_FACTOR * timeout
        for rank, placement in enumerate(self._deployment.placements.learners):
            options = {"label": f"Learner {rank}", "max_restarts": 0, **placement.options}
            self._actors.append(
                spawn_actor(LearnerActor, *settings, checkpoints, rank, agent_timeout, timeout=timeout, **options)
            )
        await gather_or_cancel(map(wait_until_ready, self._actors))
        if len(self._actors) > 1:
            address = await self._actors[0].open_rendezvous()
            await gather_or_cancel(
                actor.join_process_group(address, len(self._actors), timeout) for actor in self._actors
            )

    def _stop_actors(self) -> None:
        while self._actors:
            stop_actor(self._actors.pop())
