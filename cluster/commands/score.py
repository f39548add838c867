"""`latenthive score`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .output import JsonFlag, SetOption, create_progress_bars, print_result

if TYPE_CHECKING:
    from rich.console import RenderableType


def score_answers(
    tasks: Annotated[
        str, typer.Option(metavar="FILE", help="The tasks: a file, a PDDL directory, hf:... or builtin:...")
    ],
    answers: Annotated[str, typer.Option(metavar="FILE", help='JSON Lines: one {"answer": text} per task, in order.')],
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Grade a file of answers. For a multi-turn task, an answer is one action per line."""
    import asyncio

    from ...actors.tasks.base import MissingLibraryError, Outcome
    from ...actors.tasks.grading import grade_answers, read_answers
    from ...actors.tasks.loading import load_tasks
    from ..config import load_config

    loaded_tasks = load_tasks(tasks, load_config(path=None, overrides=overrides or []).tasks)
    submitted_answers = read_answers(answers)
    progress_bars = create_progress_bars()
    progress_bars.live.transient = True
    with progress_bars:
        bar_id = progress_bars.add_task("Grading", total=len(loaded_tasks))
        results = asyncio.run(grade_answers(loaded_tasks, submitted_answers, lambda: progress_bars.advance(bar_id)))
    outcomes = [result for result in results if isinstance(result, Outcome)]
    summary = {
        "accuracy": sum(outcome.success for outcome in outcomes) / len(outcomes) if outcomes else None,
        "reward": sum(outcome.reward for outcome in outcomes) / len(outcomes) if outcomes else None,
        "tasks": len(loaded_tasks),
        "graded": len(outcomes),
        "rewards": [result.reward if isinstance(result, Outcome) else None for result in results],
        "ungradable": [
            {"task": task_number, "missing_library": isinstance(result, MissingLibraryError), "reason": str(result)}
            for task_number, result in enumerate(results, 1)
            if not isinstance(result, Outcome)
        ],
    }
    print_result(as_json, summary, lambda: _render_summary(summary))


def _render_summary(summary: dict[str, Any]) -> RenderableType:
    from rich.table import Table

    table = Table(show_header=False, box=None)
    table.add_row("Graded", f"{summary['graded']:,} of {summary['tasks']:,} tasks")
    if summary["graded"]:
        table.add_row("Accuracy", f"{summary['accuracy']:.1%}")
    if summary["reward"] != summary["accuracy"]:
        table.add_row("Mean progress", f"{summary['reward']:.1%}")
    reason_counts = Counter(entry["reason"] for entry in summary["ungradable"])
    for reason, count in reason_counts.most_common(10):
        table.add_row(f"Not graded: {count:,}", reason)
    if len(reason_counts) > 10:
        table.add_row("", f"--json gives {len(reason_counts) - 10:,} more reasons.")
    return table
