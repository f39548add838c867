"""`latenthive eval`."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .output import DirectoryArgument, JsonFlag, LimitOption, SetOption, print_result
from .progress_display import build_score_table, display_progress


def evaluate_run(
    directory: DirectoryArgument,
    test: Annotated[str, typer.Option(metavar="F", help="The tasks to score.")],
    limit: LimitOption = None,
    online: Annotated[bool, typer.Option("--online", help="Let a copy of the bank grow during the test.")] = False,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a run on tasks, writing nothing to its bank."""
    from ...actors.tasks.loading import load_tasks
    from ..storage.run_directory import RunDirectory

    run_directory = RunDirectory(directory).require_bank()
    config = run_directory.load_config(overrides)
    tasks = load_tasks(test, config.tasks)

    from ..hive import Hive

    with contextlib.ExitStack() as stack:
        bank_directory = run_directory.bank
        if online:
            from ...memory_hierarchy.io.durable import mark_in_use
            from ..storage.bank_admin import BankAdmin

            temporary_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="online-", dir=run_directory.path))
            )
            stack.enter_context(mark_in_use(temporary_directory))
            bank_directory = temporary_directory / "bank"
            with BankAdmin(run_directory.path, overrides) as bank:
                bank.copy_to(bank_directory)
        hive = stack.enter_context(
            Hive(run_directory.path, config, watch=stack.enter_context(display_progress()), bank=bank_directory)
        )
        score = hive.evaluate(tasks, limit, online=online).to_json()
    print_result(as_json, score, lambda: build_score_table({str(score["memory"]): score}))
