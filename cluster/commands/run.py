"""`latenthive run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from .output import JsonFlag, SetOption, create_console, print_result
from .progress_display import build_score_table, display_progress

MAX_HISTORY_STEPS = 1000
"""A history is merged in memory, so a run with more steps records one only if run.history is set."""


def run_pipeline(
    config_file: Annotated[
        str | None, typer.Argument(metavar="[CONFIG.toml]", help="A config file, or the preset `paper`.")
    ] = None,
    tasks: Annotated[
        list[str] | None, typer.Option(metavar="F", help="Training tasks. Repeatable. Default: the built-in task.")
    ] = None,
    test: Annotated[str | None, typer.Option(metavar="F", help="Test tasks. Default: a tenth held out.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run directory; an existing one is resumed. Default: a new one."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score a seeded sample of this many test tasks.")] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fill the bank, warm-start, run LMPO, evaluate and report."""
    from ...actors.tasks.loading import BUILTIN_TEST_SOURCES, resolve_source_path
    from ..storage.run_directory import RunDirectory

    run_directory = RunDirectory(out or Path("runs") / time.strftime("%Y%m%d-%H%M%S"))
    config = run_directory.load_config(overrides, config_file)
    has_default_tasks = not tasks and set(config.run.tasks) <= BUILTIN_TEST_SOURCES.keys()
    tasks, test = tasks or list(config.run.tasks), test or config.run.test
    task_overrides = {
        "run.tasks": list(map(resolve_source_path, tasks)),
        "run.test": test and resolve_source_path(test),
    }
    config = config.override(task_overrides | {"run.test_limit": limit or config.run.test_limit})

    from ..hive import Hive
    from ..job import check_default_tasks, load_task_splits, run_job
    from ..report.run import write_run_report

    train_tasks, test_tasks = load_task_splits(config)
    record_history = config.lmpo.steps <= MAX_HISTORY_STEPS if config.run.history is None else config.run.history
    with (
        display_progress() as on_progress,
        Hive(run_directory.path, config, watch=on_progress, history=record_history) as hive,
    ):
        if has_default_tasks:
            hive.wait(check_default_tasks(hive.running, train_tasks))
        results = hive.wait(run_job(hive.running, train_tasks, test_tasks))
    print_result(as_json, results, lambda: build_score_table(results["table"]))
    create_console(stderr=True).print(f"Report: {write_run_report(run_directory)}", soft_wrap=True)
