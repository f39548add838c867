"""The one LMPO loop, for collected and for served groups: train, log, commit, publish."""

import dataclasses
import time
from typing import Any

from ...actors.runtime.concurrency import gather_or_cancel
from ...protocols.errors import HiveError
from ..run_context import RunContext
from ..storage.metrics_log import append_metrics
from .group_queue import GroupQueue, QueuedGroup
from .learners import Learners


async def run_training_loop(context: RunContext, learners: Learners, queue: GroupQueue[Any]) -> None:
    start_time = time.perf_counter()
    while queue.has_next_step():
        try:
            await _run_step(context, learners, queue, start_time)
        except HiveError as error:
            await queue.handle_error(error)


async def _run_step(context: RunContext, learners: Learners, queue: GroupQueue[Any], start_time: float) -> None:
    idle_seconds = 0.0

    async def get_groups(indices: range, lost_index: int | None) -> dict[int, QueuedGroup]:
        nonlocal idle_seconds
        if lost_index is not None:
            queue.reissue_group(lost_index)
        wait_start_time = time.perf_counter()
        groups = await queue.wait_for_groups(indices)
        idle_seconds += time.perf_counter() - wait_start_time
        return groups

    await get_groups(range(1), None)  # Learners start only once there is a group to train on.
    first_wait_seconds, idle_seconds = idle_seconds, 0.0
    # The second raises a group's own error at once, which the first would take for a lost learner and retry.
    result, slots = await gather_or_cancel(
        [
            learners.run_lmpo_step(get_groups, queue.groups_per_step, queue.step + queue.schedule_offset),
            queue.wait_for_step(),
        ]
    )
    (metrics,), elapsed_seconds = result.metrics, time.perf_counter() - start_time
    row = dataclasses.asdict(metrics) | {
        "lag": queue.step - min(slot.step for slot in slots),
        "version": context.versions.get_version_number(result.digest),
        "composer": result.digest,
        "task_ids": [slot.task_id for slot in slots if slot.result.result()],
        "elapsed": elapsed_seconds,
        "learner_idle_seconds": first_wait_seconds + idle_seconds / learners.count,
        **await queue.collect_metrics(slots, elapsed_seconds),
    }
    # Logged first, so that every committed step has its row.
    append_metrics(context.run_directory.metrics, queue.stage, queue.step + 1, **row)
    await learners.commit_step(result, **queue.get_progress_changes(slots))
    queue.step += 1
    queue.release_step()
    await queue.finish_step(slots, row)
