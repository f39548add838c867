"""`latenthive check`"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocols.errors import InputError
from .output import JsonFlag, print_result

if TYPE_CHECKING:
    from ...protocols.checker import Verdict

EXIT_VIOLATION = 1
EXIT_UNDECIDED = 4
_MAX_DISPLAYED_ANOMALIES = 10


def check_history_file(
    history: Annotated[Path, typer.Argument(metavar="HISTORY.jsonl", help="A recorded history.")],
    level: Annotated[
        str | None, typer.Option(help="strong, bounded, causal or eventual. By default, what each read asked for.")
    ] = None,
    versions: Annotated[int | None, typer.Option(min=0, help="How many versions a bounded read may lag.")] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="How long a bounded read may lag, or eventual reads take to converge.")
    ] = None,
    budget: Annotated[float, typer.Option(min=0, help="CPU seconds before a search gives up as undecided.")] = 30.0,
    as_json: JsonFlag = False,
) -> None:
    """Check a recorded history against a consistency level. Exits with 1 on a violation, and 4 if undecided."""
    from ...memory_hierarchy.io.history_files import read_history
    from ...protocols import checker

    events = read_history(history)
    if not events:
        raise InputError(f"{history} contains no events, so there is nothing to check. Record the run again.")
    try:
        verdict = checker.check(events, level, versions=versions, seconds=seconds, budget=budget)
    except InputError as error:
        raise InputError(f"Cannot check {history}: {error}") from None
    print_result(as_json, dataclasses.asdict(verdict), lambda: _render_verdict(verdict))
    if not verdict.ok:
        raise typer.Exit(EXIT_UNDECIDED if verdict.ok is None else EXIT_VIOLATION)


def _render_verdict(verdict: Verdict) -> str:
    scope = f"{verdict.operations:,} operations at the {verdict.level} level"
    if verdict.ok:
        return f"ok: no violation in {scope}."
    if verdict.ok is None:
        return "\n".join([f"undecided: {scope}. A larger --budget may decide it.", *verdict.undecided])
    counts = ", ".join(f"{count:,} {kind}" for kind, count in verdict.counts.items())
    paragraphs = [f"violation: {counts} in {scope}."]
    for anomaly in verdict.anomalies[:_MAX_DISPLAYED_ANOMALIES]:
        paragraphs.append(f"{anomaly.kind}, lines {', '.join(map(str, anomaly.witness))}\n{anomaly.message}")
    if len(verdict.anomalies) > _MAX_DISPLAYED_ANOMALIES:
        paragraphs.append("--json explains more of them.")
    return "\n\n".join([*paragraphs, *verdict.undecided])
