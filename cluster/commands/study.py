"""`latenthive study`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocols.errors import InputError
from .output import JsonFlag, SetOption, create_console, print_result
from .progress_display import display_progress

if TYPE_CHECKING:
    from rich.console import RenderableType

    from ..studies.base import Row
    from ..studies.plan import Study

_MAX_UNWRAPPED_LENGTH = 16
"""Words up to this length are never wrapped, even if the table becomes wider than the terminal."""


def run_study_command(
    name: Annotated[
        str, typer.Argument(metavar="NAME|FILE.toml", help="staleness, lag, scaling, memory, or a study file.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The study directory; an existing one is resumed.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run the file's short version.")] = False,
    sweeps: Annotated[
        list[str] | None, typer.Option("--sweep", metavar="NAME", help="Run only this sweep. Repeatable.")
    ] = None,
    show: Annotated[bool, typer.Option("--show", help="Print the study's file, to copy, and run nothing.")] = False,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a sweep, and write its rows and a report. Exits with 1 if a history violates its consistency level."""
    from ..studies.plan import plan_study, resolve_study_file
    from ..studies.runner import run_study

    if show:
        print(resolve_study_file(name).read_text(encoding="utf-8"), end="")
        return
    study_spec = plan_study(name, overrides or (), quick=quick, sweeps=sweeps or ())
    if out is None:
        raise InputError(f"The study's {len(study_spec.cells)} cells are valid. Give --out DIR to run them.")
    with display_progress() as on_progress:
        rows = run_study(study_spec, out, on_progress)
    print_result(as_json, rows, lambda: _render_tables(study_spec, rows))
    create_console(stderr=True).print(f"The report is {out / 'report.html'}", soft_wrap=True)
    if any(row.get("violations") for row in rows):
        raise typer.Exit(1)


def _render_tables(study_spec: Study, rows: Sequence[Row]) -> RenderableType:
    from rich import box
    from rich.console import Group
    from rich.table import Table

    tables = []
    for sweep, axes in {cell.sweep: cell.axes for cell in study_spec.cells}.items():
        sweep_rows = [row for row in rows if row["sweep"] == sweep and not row["projected"]]
        column_keys = [
            key
            for key in (*axes, "seed", *study_spec.kind.summary_columns)
            if any(row.get(key) is not None for row in sweep_rows)
        ]
        simulated_count = sum(bool(row["simulated"]) for row in sweep_rows)
        note = (
            ""
            if not simulated_count
            else " (simulated models)"
            if simulated_count == len(sweep_rows)
            else " (some models simulated)"
        )
        table = Table(title=sweep + note, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
        for key in column_keys:
            heading = key.rpartition(".")[2].replace("_", " ")
            words = " ".join([heading, *(_format_cell(row[key]) for row in sweep_rows)]).split()
            table.add_column(heading, overflow="fold", min_width=min(_MAX_UNWRAPPED_LENGTH, max(map(len, words))))
        for row in sweep_rows:
            table.add_row(*(_format_cell(row[key]) for key in column_keys))
        tables.append(table)
    return Group(*tables)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)
