"""`latenthive report`."""

from pathlib import Path
from typing import Annotated

import typer

from ...protocols.errors import InputError
from .output import JsonFlag, create_console, print_result


def generate_report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run directory or a study directory.")],
    as_json: JsonFlag = False,
) -> None:
    """Write report.html for a run or a study: one file that opens offline."""
    from ..report.run import write_run_report
    from ..report.study import REPORT_JSON_NAME, rebuild_study_report
    from ..storage.run_directory import RunDirectory

    run_directory = RunDirectory(directory)
    if run_directory.exists:
        path = write_run_report(run_directory)
    elif (run_directory.path / REPORT_JSON_NAME).is_file():
        path = rebuild_study_report(run_directory.path)
    else:
        raise InputError(
            f"{run_directory.path} contains neither a run nor a finished study. Pass the --out directory of one."
        )
    if as_json:
        print_result(as_json, {"report": str(path), "bytes": path.stat().st_size}, str)
    else:
        create_console().print(f"The report is {path}", soft_wrap=True)
