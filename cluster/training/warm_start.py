"""The supervised warm start: trains the composer on the turns of successful episodes."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from ...actors.lmpo.rehearsal import MAX_REPLY_CHARACTERS
from ...actors.tasks.base import Task
from ..run_context import RunContext
from ..storage.metrics_log import Status, append_metrics, read_metrics
from .drafter_phase import run_drafter_phase
from .epochs import iterate_epochs
from .examples import collect_episode_examples
from .learners import Learners

_LABEL = "Warm start"
_LOSS_WINDOW = 20
_CHECK_INTERVAL = 5
_COMMIT_SECONDS = 10
"""Saving a checkpoint can cost a quarter of a step, so short steps are committed about this often."""


async def run_warm_start(context: RunContext, learners: Learners, tasks: Sequence[Task]) -> None:
    settings, progress = context.config.warm_start, context.versions.progress
    offset, completed_steps = progress.warm_offset, progress.warm_steps - progress.warm_offset
    if completed_steps >= settings.steps or progress.lmpo_steps > progress.lmpo_offset:
        return
    rows = sorted(read_metrics(context.run_directory.metrics), key=lambda row: row["step"])
    losses = [
        row["loss"] for row in rows if row["stage"] == "warm_start" and offset < row["step"] <= offset + completed_steps
    ]
    if has_converged(losses, settings.enough_loss):
        return
    examples_by_task = await collect_episode_examples(context, tasks, settings.steps * settings.batch)
    episode_examples = [example_list for _, example_list in examples_by_task]
    if not episode_examples:
        context.on_status(Status(_LABEL, 0, settings.steps, "skipped: the team solved no task to learn from"))
        return
    if context.config.composer.is_drafting and not completed_steps:
        await run_drafter_phase(context, learners, tasks, examples_by_task)
    # An episode's examples stay adjacent, because its roles share the sources that the composer encodes.
    stream = itertools.chain.from_iterable(iterate_epochs(episode_examples, context.config.seed))
    examples, steps_per_commit = itertools.islice(stream, completed_steps * settings.batch, None), 1
    sources = (
        source for example_list in episode_examples for example in example_list for source in example.request.sources
    )
    replies = sorted({source.reply for source in sources if len(source.reply) <= MAX_REPLY_CHARACTERS})
    context.on_status(Status(_LABEL, completed_steps, settings.steps))
    while completed_steps < settings.steps:
        steps_per_commit = min(
            steps_per_commit, settings.steps - completed_steps, _CHECK_INTERVAL - completed_steps % _CHECK_INTERVAL
        )
        batches = [list(itertools.islice(examples, settings.batch)) for _ in range(steps_per_commit)]
        result = await learners.run_warm_start_steps(batches, replies)
        for step, metrics in enumerate(result.metrics, offset + completed_steps + 1):
            append_metrics(context.run_directory.metrics, "warm_start", step, **dataclasses.asdict(metrics))
            losses.append(metrics.loss)
        completed_steps += steps_per_commit
        await learners.commit_step(result, warm_steps=offset + completed_steps)
        if has_converged(losses, settings.enough_loss):
            return context.on_status(
                Status(_LABEL, completed_steps, completed_steps, f"loss {losses[-1]:.3f}, converged")
            )
        context.on_status(Status(_LABEL, completed_steps, settings.steps, f"loss {losses[-1]:.3f}"))
        steps_per_commit = max(1, int(_COMMIT_SECONDS / max(metrics.seconds for metrics in result.metrics)))


def has_converged(losses: Sequence[float], loss_threshold: float) -> bool:
    """Checked at fixed steps, so that the step at which a run stops does not depend on its commits."""
    is_checked = len(losses) >= _LOSS_WINDOW and len(losses) % _CHECK_INTERVAL == 0
    return is_checked and statistics.fmean(losses[-_LOSS_WINDOW:]) < loss_threshold
