"""Scores composers on validation tasks concurrently with training, and publishes the best at the end."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Self

from ...actors.runtime.concurrency import cancel_and_wait, gather_or_cancel
from ...actors.tasks.base import Outcome, Task
from ...actors.tasks.selection import fingerprint_tasks
from ...protocols.latents import ComposerVersion
from ..evaluation import evaluate_tasks
from ..run_context import RunContext
from ..storage.metrics_log import append_metrics
from .design_choice import MAX_REWARD, choose_fallback_design
from .progress import Candidate


class Validation:
    """Entering scores the composer that training starts from. Leaving scores the last, and publishes the best.

    The bank grows between validations, so the final candidates are scored again on the final bank.
    """

    def __init__(self, context: RunContext, tasks: Sequence[Task]) -> None:
        self._context = context
        self._tasks = tasks
        self._scoring_task: asyncio.Task[None] | None = None
        self._last_digest: str | None = None
        self._last_key: tuple[str, tuple[int, ...]] | None = None
        """The composer's digest and the bank's version of `_last_outcomes`."""
        self._last_outcomes: dict[str, Outcome] = {}
        self._logged_digests: set[str] = set()

    async def __aenter__(self) -> Self:
        registry, tasks_digest = self._context.versions, fingerprint_tasks(self._tasks)
        best = registry.progress.best
        if best and registry.progress.validated != tasks_digest:
            # Scores on different tasks are not comparable, so the best candidate is scored again.
            best = await self._score_composer(best.version, best.step)
        registry.commit_progress(best=best, validated=tasks_digest)
        self._last_digest = best and best.version.digest
        self._logged_digests.update(
            candidate.version.digest for candidate in (best, registry.progress.baseline) if candidate
        )
        await self.start_scoring()  # Also on resume: a crash may have interrupted a validation.
        if best is None:
            # Wait for the result, so that a baseline is committed before training continues.
            await self._wait_for_scoring()
        if registry.progress.baseline is None:
            registry.commit_progress(baseline=registry.progress.best)
        return self

    async def __aexit__(self, exception_type: object, *_: object) -> None:
        if exception_type:
            await cancel_and_wait(filter(None, [self._scoring_task]))
            return
        await self._wait_for_scoring()
        await self._choose_best()

    async def _choose_best(self) -> None:
        """Scores the last, best and baseline composers on the same bank version. A tie goes to the later one."""
        registry, progress = self._context.versions, self._context.versions.progress
        candidates = {registry.current.digest: (registry.current, progress.lmpo_steps)}
        for candidate in filter(None, (progress.best, progress.baseline)):
            candidates.setdefault(candidate.version.digest, (candidate.version, candidate.step))
        (version, step), *other_candidates = candidates.values()
        # A finished run's current composer is its best, from an earlier step.
        best = await self._score_composer(
            version, progress.best.step if progress.best and version == progress.best.version else step
        )
        outcomes = self._last_outcomes
        for version, step in other_candidates:
            if (
                await self._may_improve(version, outcomes)
                and (other_candidate := await self._score_composer(version, step)).reward > best.reward
            ):
                best, outcomes = other_candidate, self._last_outcomes
        config, fallback_design = self._context.config, None
        if config.composer.is_drafting and config.memory.design == "latent" and config.memory.fall_back:
            fallback_design = await choose_fallback_design(
                outcomes, lambda design, task_ids: self._run_tasks(best.version, task_ids, design)
            )
        registry.commit_progress(best=best, baseline=None, fallback_design=fallback_design)
        await registry.switch_composer(best.version.digest)

    async def _may_improve(self, version: ComposerVersion, outcomes: Mapping[str, Outcome]) -> bool:
        """`version` can improve only on the tasks whose reward is below MAX_REWARD, which are usually few."""
        task_ids = {id for id, outcome in outcomes.items() if outcome.reward != MAX_REWARD}
        if 2 * len(task_ids) > len(outcomes):
            return True
        new_outcomes = await self._run_tasks(version, task_ids)
        return sum(outcome.reward - outcomes[id].reward for id, outcome in new_outcomes.items()) > 0

    async def start_scoring(self) -> None:
        """Waits for the previous validation, then starts scoring the current composer in the background."""
        registry = self._context.versions
        with ExitStack() as pin_stack:
            version, step = pin_stack.enter_context(registry.pin_version()), registry.progress.lmpo_steps
            await self._wait_for_scoring()
            if version.digest != self._last_digest:
                self._last_digest = version.digest
                self._scoring_task = asyncio.create_task(
                    self._score_and_update_best(version, step, pin_stack.pop_all())
                )

    async def _wait_for_scoring(self) -> None:
        scoring_task, self._scoring_task = self._scoring_task, None
        if scoring_task:
            await scoring_task

    async def _score_and_update_best(self, version: ComposerVersion, step: int, pin_stack: ExitStack) -> None:
        with pin_stack:
            candidate = await self._score_composer(version, step)
            best = self._context.versions.progress.best
            if best is None or candidate.reward >= best.reward:
                self._context.versions.commit_progress(best=candidate)

    async def _score_composer(self, version: ComposerVersion, step: int) -> Candidate:
        """Only a composer's first score is logged, so that its metrics row keeps the step that produced it."""
        key = version.digest, await self._context.versions.read_bank_version()
        if key != self._last_key:
            self._last_key, self._last_outcomes = key, await self._run_tasks(version, {task.id for task in self._tasks})
        outcomes = self._last_outcomes.values()
        reward, accuracy = fmean(outcome.reward for outcome in outcomes), fmean(outcome.success for outcome in outcomes)
        if version.digest not in self._logged_digests:
            self._logged_digests.add(version.digest)
            path = self._context.run_directory.metrics
            append_metrics(path, "validation", step, mean_reward=reward, accuracy=accuracy, tasks=len(outcomes))
        return Candidate(version=version, step=step, reward=reward)

    async def _run_tasks(
        self, version: ComposerVersion, task_ids: Collection[str], design: str | None = None
    ) -> dict[str, Outcome]:
        context, outcomes = self._context, dict[str, Outcome]()
        specs = context.make_rollout_specs(version, design=design)
        task_partitions = [
            [task for task in self._tasks[index :: len(specs)] if task.id in task_ids] for index in range(len(specs))
        ]
        # Validation runs concurrently with rollouts, so leave them most of the batch and of the KV cache.
        concurrency = max(1, context.population.capacity // 4)
        await gather_or_cancel(
            evaluate_tasks(context.population, tasks, spec, on_outcome=outcomes.__setitem__, concurrency=concurrency)
            for tasks, spec in zip(task_partitions, specs, strict=True)
            if tasks
        )
        return outcomes
