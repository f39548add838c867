"""The lag study: LMPO from one warm start, with rollouts from increasingly stale composer versions."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, cast

from ...actors.checkpoints import Checkpoints, format_composer_filename
from ...actors.tasks.selection import sample_tasks
from ...protocols.errors import InputError
from ...protocols.settings import Settings
from ..async_hive import AsyncHive
from ..config import Config
from ..evaluation import compute_wilson_interval
from ..hive import Hive
from ..job import load_task_splits
from ..report.charts import Chart, Series
from ..storage.metrics_log import read_metrics
from ..storage.run_directory import RunDirectory
from ..training.bank_seeding import seed_bank
from ..training.composer_registry import ComposerRegistry
from ..training.learners import Learners
from ..training.lmpo import run_lmpo
from .base import Cell, CellResult, MeasureCell, Measurement, Row, StudyContext, StudyKind
from .hives import (
    compute_data_digest,
    create_isolated_hive,
    get_training_directory,
    require_real_models,
    reset_config_keys,
)
from .plots import SEED_INTERVAL_NOTE, build_curve_chart, build_sweep_chart, format_chart_title, group_by_label


class LagWorkload(Settings):
    """It has no keys: the tasks are `run.tasks`, and the composer is scored on `run.test`."""


class LagStudy(StudyKind[LagWorkload]):
    title = "What lag costs LMPO"
    description = (
        "Every cell trains the same warm-started composer, with rollouts up to lmpo.max_lag steps behind the learner. "
        "Reward is that of the sampled training rollouts. Accuracy is greedy, on test tasks, after the last step."
    )
    summary_columns = ("final_reward", "accuracy", "clipped_share", "effective_sample_size", "rollouts_per_second")
    workload = LagWorkload

    def validate_cell(self, cell: Cell[LagWorkload]) -> str:
        require_real_models(cell.config)
        if not (cell.config.trains_composer and cell.config.lmpo.steps):
            raise InputError("The lag study runs LMPO. Set memory.design=latent, and lmpo.steps to 1 or more.")
        return compute_data_digest(*load_task_splits(cell.config))

    def get_hive_config(self, cell: Cell[LagWorkload]) -> Config:
        return reset_config_keys(cell.config, "seed", "lmpo.", "memory.grow", "run.test_limit").override(
            {"lmpo.steps": 0}
        )

    @contextlib.asynccontextmanager
    async def open(
        self, config: Config, cells: Sequence[Cell[LagWorkload]], context: StudyContext
    ) -> AsyncIterator[MeasureCell[LagWorkload]]:
        tasks, test_tasks = load_task_splits(config)
        async with Hive(
            get_training_directory(context, config, compute_data_digest(tasks)), config, watch=context.watch
        ) as hive:
            await hive.train(tasks)
            with (
                tempfile.TemporaryDirectory() as scratch_directory,
                contextlib.closing(_TrainingBranch(hive, scratch_directory)) as branch,
            ):

                async def measure_cell(cell: Cell[LagWorkload]) -> Measurement:
                    learners = await branch.reset_training(cell.config)
                    cell_hive = await create_isolated_hive(hive, cell.config, context)
                    run_context = replace(cell_hive, run_directory=branch.run_directory, versions=branch.versions)
                    await seed_bank(run_context, tasks)
                    await run_lmpo(
                        run_context, learners, tasks, sample_tasks(test_tasks, cell.config.run.test_limit, 0)
                    )
                    return analyse_metrics(read_metrics(branch.run_directory.metrics), cell.config)

                yield measure_cell
            await hive.versions.prune_checkpoints()

    def build_charts(self, sweep: Sequence[CellResult[LagWorkload]]) -> list[Chart]:
        note = "Bands span the seeds."
        return [
            build_curve_chart(sweep, "reward_by_step", "Step", "Reward"),
            _build_reward_by_time_chart(sweep),
            build_sweep_chart(sweep, "final_reward", "Reward over the last quarter of the steps", note),
            build_sweep_chart(sweep, "accuracy", "Test accuracy after LMPO", SEED_INTERVAL_NOTE),
            build_curve_chart(sweep, "lag_histogram", "Lag", "Share of steps", kind="bar"),
            build_sweep_chart(sweep, "clipped_share", "Clipped share", note),
            build_sweep_chart(sweep, "effective_sample_size", "Effective sample size", note),
            build_sweep_chart(sweep, "rollouts_per_second", "Rollouts per second", note),
            build_sweep_chart(sweep, "learner_idle_share", "Learner idle", note),
            build_sweep_chart(sweep, "agents_idle_share", "Agents idle", note),
        ]


class _TrainingBranch:
    """Trains in a scratch run directory, without changing the hive's progress, and can reset to that progress."""

    def __init__(self, hive: AsyncHive, scratch_directory: str) -> None:
        self.run_directory = RunDirectory(scratch_directory)
        self._hive = hive
        initial_files = format_composer_filename(hive.versions.current.digest), hive.versions.progress.checkpoint or ""
        checkpoints = cast(Checkpoints, _ProtectedCheckpoints(hive.deployment.checkpoints, initial_files))
        self.versions = ComposerRegistry(
            replace(hive.deployment, checkpoints=checkpoints), self.run_directory, hive.versions.current
        )
        self._exit_stack = contextlib.ExitStack()
        self._learners: dict[Settings, Learners] = {}

    async def reset_training(self, config: Config) -> Learners:
        """Learners take seconds to start, so they are reused while only lmpo.max_lag and seed change."""
        initial_versions = self._hive.versions
        self.run_directory.metrics.unlink(missing_ok=True)
        self.versions.commit_progress(**dict(initial_versions.progress) | {"filled": ()})
        await self.versions.switch_composer(initial_versions.current.digest)
        key = config.lmpo.model_copy(update={"max_lag": 0})
        # Without a warm start there is no checkpoint to restore a learner from.
        if key not in self._learners or initial_versions.progress.checkpoint is None:
            self.close()
            deployment = replace(self._hive.deployment, config=config.override({"seed": self._hive.config.seed}))
            self._learners[key] = self._exit_stack.enter_context(Learners(deployment, self.versions))
            await self._learners[key].start_actors()  # Before timing begins.
        return self._learners[key]

    def close(self) -> None:
        self._learners.clear()
        self._exit_stack.close()


class _ProtectedCheckpoints:
    """Wraps the checkpoint store so that pruning never deletes `protected_names`."""

    def __init__(self, checkpoints: Checkpoints, protected_names: Collection[str]) -> None:
        self._checkpoints = checkpoints
        self._protected_names = protected_names

    async def prune_except(self, names: Collection[str]) -> None:
        await self._checkpoints.prune_except({*names, *self._protected_names})


def analyse_metrics(metrics: Sequence[Mapping[str, Any]], config: Config) -> Measurement:
    steps = [row for row in metrics if row["stage"] == "lmpo"]
    validation_rows = sorted((row for row in metrics if row["stage"] == "validation"), key=lambda row: row["step"])
    # When the learner started to wait for each step's groups, which is also when new rollouts were submitted.
    wait_start_times = [row["elapsed"] - row["seconds"] - row["learner_idle_seconds"] for row in steps]
    seconds = steps[-1]["elapsed"] - wait_start_times[0]
    collect_intervals = [
        (wait_start_times[index - row["lag"]], row["collect_seconds"]) for index, row in enumerate(steps)
    ]
    rewards, signal_rows = [row["mean_reward"] for row in steps], [row for row in steps if row["groups_with_signal"]]
    last_validation = validation_rows[-1]
    rollout_count = len(steps) * config.lmpo.groups_per_step * config.lmpo.group_size
    low, high = compute_wilson_interval(
        round(last_validation["accuracy"] * last_validation["tasks"]), last_validation["tasks"]
    )
    values: Row = {
        "steps": len(steps),
        "steps_with_signal": len(signal_rows),
        "mean_lag": fmean(row["lag"] for row in steps),
        "mean_reward": fmean(rewards),
        "final_reward": fmean(rewards[-max(1, len(rewards) // 4) :]),
        "accuracy_before": validation_rows[0]["accuracy"],
        "accuracy": last_validation["accuracy"],
        "accuracy_low": low,
        "accuracy_high": high,
        "clipped_share": fmean(row["clipped_share"] for row in signal_rows) if signal_rows else None,
        "effective_sample_size": fmean(row["effective_sample_size"] for row in signal_rows) if signal_rows else None,
        "max_logprob_gap": max((row["max_logprob_gap"] for row in signal_rows), default=None),
        "seconds": seconds,
        "rollouts_per_second": rollout_count / seconds,
        "learner_idle_share": sum(row["learner_idle_seconds"] for row in steps) / seconds,
        "agents_idle_share": max(0.0, 1 - _compute_union_length(collect_intervals) / seconds),
    }
    lag_counts = Counter(row["lag"] for row in steps)
    curves = {
        "reward_by_step": [(row["step"], row["mean_reward"]) for row in steps],
        "seconds_by_step": [(row["step"], row["elapsed"] - wait_start_times[0]) for row in steps],
        "accuracy_by_step": [(row["step"], row["accuracy"]) for row in validation_rows],
        "lag_histogram": [(lag, lag_counts[lag] / len(steps)) for lag in sorted(lag_counts)],
    }
    return Measurement(values, curves)


def _compute_union_length(intervals: Sequence[tuple[float, float]]) -> float:
    """The length of the union of `intervals`, each a (start, length) pair."""
    total, max_end = 0.0, -float("inf")
    for start, length in sorted(intervals):
        total += max(0.0, start + length - max(start, max_end))
        max_end = max(max_end, start + length)
    return total


def _build_reward_by_time_chart(sweep: Sequence[CellResult[LagWorkload]]) -> Chart:
    def average_curve(seeds: Sequence[CellResult[LagWorkload]], curve: str) -> tuple[float, ...]:
        return tuple(fmean(y for _, y in step) for step in zip(*(seed.curves[curve] for seed in seeds), strict=True))

    series = (
        Series(name, average_curve(seeds, "seconds_by_step"), average_curve(seeds, "reward_by_step"))
        for name, seeds in group_by_label(sweep).items()
    )
    return Chart(format_chart_title(sweep, "Reward by time"), "Seconds", "Reward", tuple(series))
