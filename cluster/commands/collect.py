"""`latenthive collect`."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...protocols.errors import InputError
from .output import DirectoryArgument, JsonFlag, LimitOption, SetOption, print_result
from .progress_display import display_progress

if TYPE_CHECKING:
    from ...actors.tasks.base import Task
    from ..async_hive import AsyncHive
    from ..storage.partial_rollouts import PartialRollouts


def collect_rollouts(
    directory: DirectoryArgument,
    tasks: Annotated[str, typer.Option(metavar="F", help="The tasks to run.")],
    rollouts: Annotated[Path, typer.Option(metavar="OUT.jsonl", help="Where to write one line per rollout.")],
    limit: LimitOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Sample one group of team runs per task, with token ids and log-probabilities."""
    from ...actors.tasks.loading import load_tasks
    from ...actors.tasks.selection import sample_tasks
    from ..storage.run_directory import RunDirectory

    run_directory = RunDirectory(directory).require_exists()
    config = run_directory.load_config(overrides)
    loaded_tasks = load_tasks(tasks, config.tasks)
    if rollouts.is_dir() or rollouts.resolve() == Path(tasks).resolve():
        raise InputError(f"--rollouts {rollouts} is a directory or the task file itself. Name a new file.")

    from ..hive import Hive
    from ..storage.partial_rollouts import PartialRollouts

    # An existing file is replaced only by a complete one, and a failed collection keeps its partial output.
    partial_rollouts = PartialRollouts(rollouts)
    try:
        partial_rollouts.path.touch()
    except OSError as error:
        raise InputError(f"Cannot write {rollouts}: {error.strerror}. Choose another path.") from None
    selected_tasks = sample_tasks(loaded_tasks, limit, config.seed) if limit else loaded_tasks
    with display_progress() as on_progress, Hive(run_directory.path, config, watch=on_progress) as hive:
        summary = hive.wait(_write_rollouts(hive.running, selected_tasks, partial_rollouts))
    partial_rollouts.finish()
    summary_template = (
        "{rollouts} rollouts in {seconds:.1f} s, {rollouts_per_second:.2f} a second; mean reward {mean_reward:.3f}"
    )
    print_result(
        as_json, summary, lambda: summary_template.format(**summary) + " (simulated models)" * summary["simulated"]
    )


async def _write_rollouts(hive: AsyncHive, tasks: Sequence[Task], partial_rollouts: PartialRollouts) -> dict[str, Any]:
    from ...actors.tasks.selection import fingerprint_answers
    from ...protocols.codec import compute_digest
    from ..storage.partial_rollouts import encode_group

    config = hive.config.model_dump_json(exclude={"cluster"})
    job_digest = compute_digest(
        str(hive.run_directory.path), config, hive.versions.current.digest, fingerprint_answers(tasks)
    )
    group_size = hive.config.lmpo.group_size
    first_index, rewards = partial_rollouts.resume(job_digest, [task.id for task in tasks], group_size)
    resumed_count, ungradable_count, truncated_count = len(rewards), first_index - len(rewards) // group_size, 0
    start_time = time.perf_counter()
    with partial_rollouts.path.open("ab") as file:
        async with contextlib.aclosing(hive.map_groups(encode_group, tasks, first_index=first_index)) as groups:
            async for group in groups:
                file.write(group.lines)
                file.flush()
                rewards += group.rewards
                truncated_count += group.truncated_count
                ungradable_count += not group.rewards
    seconds = time.perf_counter() - start_time
    summary = {
        "rollouts": len(rewards),
        "resumed": resumed_count,
        "seconds": seconds,
        "rollouts_per_second": (len(rewards) - resumed_count) / seconds,
        "mean_reward": sum(rewards) / max(1, len(rewards)),
        "truncated": truncated_count,
        "ungradable": ungradable_count,
        "simulated": hive.config.simulation.enabled,
    }
    if hive.config.simulation.enabled:
        return summary
    engine_stats = [await member.actor.get_stats() for member in hive.deployment.engines.members]
    return summary | {
        "engine_seconds": sum(engine.seconds for engine in engine_stats),
        "engine_flops": sum(engine.flops for engine in engine_stats),
        "composer_seconds": await hive.deployment.composers.get_busy_seconds(),
    }
