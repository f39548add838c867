"""A study's report, and the file from which it is rebuilt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_json

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import InputError
from .charts import Chart
from .page import parse_json_record, write_page

REPORT_JSON_NAME = "report.json"
MAX_ROWS = 1000


@dataclass(frozen=True, slots=True)
class StudyReport:
    format: Literal[1]
    title: str
    description: str
    charts: tuple[Chart, ...]
    rows: list[dict[str, Any]]


def write_study_report(
    folder: Path | str, title: str, description: str, charts: Sequence[Chart], rows: Sequence[Mapping[str, Any]]
) -> Path:
    """Writes `report.html`, and `report.json` for `rebuild_study_report`. Numbers that are not finite become gaps."""
    study = StudyReport(1, title, description, tuple(charts), [dict(row) for row in rows])
    write_durably(
        Path(folder) / REPORT_JSON_NAME, to_json(study, inf_nan_mode="null", fallback=lambda array: array.tolist())
    )
    return rebuild_study_report(folder)


def rebuild_study_report(directory: Path | str) -> Path:
    return write_study_page(read_study(directory), Path(directory) / "report.html")


def read_study(directory: Path | str) -> StudyReport:
    path = Path(directory) / REPORT_JSON_NAME
    if not path.is_file():
        raise InputError(
            f"{directory} contains no finished study: {REPORT_JSON_NAME} is missing. Run `latenthive study`."
        )
    return parse_json_record(StudyReport, path.read_bytes(), path)


def write_study_page(study: StudyReport, path: Path) -> Path:
    columns = list(dict.fromkeys(name for row in study.rows for name in row))
    return write_page(path, "study.html", study=study, columns=columns, rows=study.rows[:MAX_ROWS])
