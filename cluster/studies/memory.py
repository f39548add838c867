"""The memory study: design x team x task, each cell in a separate namespace, sharing trained composers."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ...actors.checkpoints import format_composer_filename
from ...actors.tasks.base import Task
from ...actors.tasks.selection import sample_tasks
from ...actors.teams.registry import make_team
from ...protocols.codec import compute_digest
from ...protocols.errors import InputError
from ...protocols.settings import Settings
from ..config import Config
from ..evaluation import Score, compute_wilson_interval
from ..hive import Hive
from ..job import load_task_splits
from ..report.charts import Chart
from ..storage.run_directory import RunDirectory
from ..training.bank_seeding import seed_bank
from ..training.progress import Progress, read_progress, write_progress
from .base import Cell, CellResult, MeasureCell, Measurement, Row, StudyContext, StudyKind
from .hives import (
    compute_data_digest,
    create_isolated_hive,
    get_training_directory,
    require_real_models,
    reset_config_keys,
)
from .plots import SEED_INTERVAL_NOTE, build_sweep_chart

_Source = Annotated[str, Field(min_length=1, max_length=4096)]
_TEST_KEYS = ("team.name", "team.also", "memory.design", "memory.retrieval", "run.test_limit")
"""Keys that choose what is tested, and never how the composer is trained."""
_PER_CALL_KEYS = ("seed", "team.", "sampling.", "tasks.", "run.", "memory.k", "memory.fill", "memory.max_chars")
_TRAINING_KEYS = ("model.name", "composer.", "warm_start.", "lmpo.", "memory.grow")


class MemoryWorkload(Settings):
    run: _Source | None = None
    """A run directory whose config and composer are used, unmodified. Unset: the study trains on `run.tasks`."""
    train_teams: tuple[_Source, ...] = Field(default=("autogen",), min_length=1, max_length=16)
    """The teams that the study trains its composer with. `team.name` is the one that is tested."""
    tasks: _Source | None = None
    """The tasks that fill the cell's bank. Unset: those that the composer was trained on."""
    test: _Source | None = None
    """The tasks to score, of which `run.test_limit` are drawn. Unset: a tenth of `workload.tasks`, or `run.test`."""
    bank_limit: int | None = Field(default=None, ge=1)
    """The bank gets a seeded sample of this many tasks."""
    online: bool = False
    """Whether finished test runs join the bank, as in the paper."""
    neighbour: bool = False
    """The control without a model: each task gets the answer of the nearest run in the bank."""


class MemoryStudy(StudyKind[MemoryWorkload]):
    title = "What each memory design scores"
    description = (
        "Each cell fills a bank of its own and scores a seeded sample of test tasks greedily, with cold caches. "
        "Intervals are Wilson's, at 95%. Tokens and seconds are per task."
    )
    summary_columns = ("accuracy", "accuracy_low", "accuracy_high", "prompt_tokens", "seconds_per_task")
    workload = MemoryWorkload

    def build_config(self, workload: MemoryWorkload, overrides: Mapping[str, Any]) -> Config:
        if workload.run:
            return RunDirectory(workload.run).require_exists().load_config(overrides)
        return super().build_config(workload, overrides)

    def validate_cell(self, cell: Cell[MemoryWorkload]) -> str:
        config, workload = cell.config, cell.workload
        require_real_models(config)
        for team in workload.train_teams:
            make_team(team, config.team, config.seed)
        if not workload.run:
            return compute_digest(
                _compute_fingerprint(_build_test_data_config(cell)), _compute_fingerprint(_extract_data_config(config))
            )
        run = RunDirectory(workload.run)
        if changed_keys := [
            key for key in config.list_differing_keys(run.load_config()) if key.startswith(_TRAINING_KEYS)
        ]:
            raise InputError(
                f"{changed_keys[0]} differs from its value in {run.path}, which is not retrained. Remove the override."
            )
        composer = read_progress(run.progress).current
        if composer is None and config.trains_composer:
            raise InputError(f"{run.path} has no trained composer. Train one with `latenthive run`.")
        return compute_digest(_compute_fingerprint(_build_test_data_config(cell)), composer or "")

    def get_hive_config(self, cell: Cell[MemoryWorkload]) -> Config:
        if cell.workload.run:
            run = RunDirectory(cell.workload.run)
            # The directory's path distinguishes two runs that have the same config.
            return reset_config_keys(cell.config, *_TEST_KEYS, *_PER_CALL_KEYS).override({"run.tasks": [str(run.path)]})
        first_team, *other_teams = cell.workload.train_teams
        return reset_config_keys(cell.config, *_TEST_KEYS).override({"team.name": first_team, "team.also": other_teams})

    @contextlib.asynccontextmanager
    async def open(
        self, config: Config, cells: Sequence[Cell[MemoryWorkload]], context: StudyContext
    ) -> AsyncIterator[MeasureCell[MemoryWorkload]]:
        run = cells[0].workload.run
        async with contextlib.AsyncExitStack() as stack:
            if run:
                run_directory = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="borrowed-", dir=context.output_directory))
                )
                _copy_composer(RunDirectory(run), RunDirectory(run_directory), config)
            else:
                run_directory = get_training_directory(
                    context, config, _compute_fingerprint(_extract_data_config(config))
                )
            hive = await stack.enter_async_context(Hive(run_directory, config, watch=context.watch))
            if not run and any(cell.config.trains_composer and not cell.workload.neighbour for cell in cells):
                await hive.train(load_task_splits(config)[0])
            await hive.versions.publish()

            async def measure_cell(cell: Cell[MemoryWorkload]) -> Measurement:
                cell_hive = await create_isolated_hive(hive, cell.config, context)
                workload = cell.workload
                limit = cell.config.run.test_limit
                tasks, test_tasks = load_task_splits(_build_test_data_config(cell))
                tasks = sample_tasks(tasks, workload.bank_limit, cell.config.seed)
                await seed_bank(cell_hive, tasks)
                if workload.neighbour:
                    return _build_measurement(await cell_hive.evaluate_neighbours(test_tasks, limit), tasks)
                return _build_measurement(await cell_hive.evaluate(test_tasks, limit, online=workload.online), tasks)

            yield measure_cell

    def build_charts(self, sweep: Sequence[CellResult[MemoryWorkload]]) -> list[Chart]:
        return [
            build_sweep_chart(sweep, "accuracy", "Accuracy", SEED_INTERVAL_NOTE),
            build_sweep_chart(sweep, "prompt_tokens", "Prompt positions per task"),
            build_sweep_chart(
                sweep, "total_tokens", "All tokens per task", "Agents, composer and the design's own calls."
            ),
            build_sweep_chart(sweep, "seconds_per_task", "Seconds per task"),
        ]


def _extract_data_config(config: Config) -> Config:
    """A Config with only the keys that select which tasks are loaded."""
    return Config(tasks=config.tasks).override({"run.tasks": config.run.tasks, "run.test": config.run.test})


def _build_test_data_config(cell: Cell[MemoryWorkload]) -> Config:
    workload, config = cell.workload, _extract_data_config(cell.config)
    if workload.tasks:
        config = config.override({"run.tasks": [workload.tasks], "run.test": None})
    return config.override({"run.test": workload.test}) if workload.test else config


def _compute_fingerprint(data_config: Config) -> str:
    sources = filter(None, (*data_config.run.tasks, data_config.run.test))
    file_versions = [(path.resolve(), path.stat().st_mtime_ns) for path in map(Path, sources) if path.exists()]
    return _compute_cached_digest(data_config.model_dump_json(), repr(file_versions))


@functools.cache
def _compute_cached_digest(config_json: str, file_versions: str) -> str:
    """Cached because many cells name the same files. `file_versions` invalidates it when one changes."""
    return compute_data_digest(*load_task_splits(Config.model_validate_json(config_json)))


def _copy_composer(source: RunDirectory, destination: RunDirectory, config: Config) -> None:
    destination.save_config(config)
    with source.hold_lock():
        if composer_digest := read_progress(source.progress).current:
            destination.checkpoints.mkdir()
            shutil.copy(source.checkpoints / format_composer_filename(composer_digest), destination.checkpoints)
            write_progress(destination.progress, Progress(current=composer_digest))


def _build_measurement(score: Score, bank_tasks: Sequence[Task]) -> Measurement:
    low, high = compute_wilson_interval(score.correct, score.tasks)
    kinds = ("prompt_tokens", "reply_tokens", "composer_tokens", "design_tokens")
    tokens = {kind: getattr(score, kind) / score.tasks for kind in kinds}
    values: Row = {
        "accuracy": score.accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "mean_reward": score.reward / score.tasks,
        "tasks": score.tasks,
        "ungradable": score.ungradable,
        "bank_tasks": len(bank_tasks),
        **tokens,
        "total_tokens": sum(tokens.values()),
        "seconds_per_task": score.seconds / score.tasks,
    }
    return Measurement(values)
