"""Seeds the bank with gold answers, or with the team's own episodes."""

from collections.abc import Sequence

from ...actors.tasks.base import Task
from ...actors.tasks.demonstrations import make_demonstrations
from ...actors.tasks.selection import fingerprint_tasks, sample_tasks
from ..evaluation import evaluate_tasks
from ..run_context import RunContext
from ..storage.metrics_log import Status

_BATCH_SIZE = 1024


async def seed_bank(context: RunContext, tasks: Sequence[Task], has_new_tasks: bool = False) -> None:
    """Unless `has_new_tasks`, previously stored answers are skipped, so that they do not overwrite corrections."""
    use_gold = context.config.memory.fill == "gold"
    trajectories = make_demonstrations(tasks) if use_gold else []
    for start in range(0, len(trajectories), _BATCH_SIZE):
        context.on_status(Status("Filling the bank", start, len(trajectories)))
        await context.session.remember(
            trajectories[start : start + _BATCH_SIZE],
            origin="demonstration",
            on_repeat="update" if has_new_tasks else "skip",
        )
        context.on_status(Status("Filling the bank", min(start + _BATCH_SIZE, len(trajectories)), len(trajectories)))
    await _seed_from_episodes(context, [task for task in tasks if not use_gold or task.gold is None])


async def _seed_from_episodes(context: RunContext, tasks: Sequence[Task]) -> None:
    config, registry = context.config, context.versions
    tasks = sample_tasks(tasks, config.run.team_runs, config.seed)
    seeding_key = f"{config.memory.namespace}:{config.memory.design}:{fingerprint_tasks(tasks)}"
    if not tasks or seeding_key in registry.progress.filled:
        return
    # An untrained composer's latents carry no information, so the team uses the text design.
    specs = context.make_rollout_specs(registry.current, design="text" if config.trains_composer else None)
    for index, spec in enumerate(specs):
        if team_tasks := tasks[index :: len(specs)]:
            await evaluate_tasks(
                context.population,
                team_tasks,
                spec,
                online=True,
                label="Filling the bank by playing",
                on_status=context.on_status,
            )
    registry.commit_progress(filled=(*registry.progress.filled, seeding_key))
