"""A study's output directory: a file for each measured cell, and the tables and report built from them."""

import csv
import io
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from ...memory_hierarchy.io.durable import write_durably
from ...protocols.errors import InputError
from ...protocols.settings import Settings
from ..report.study import write_study_report
from .base import Cell, CellResult, Measurement, Row, Value
from .plan import Study

_OUTPUT_NAMES = ("results.json", "results.csv", "curves.csv", "report.html", "runs", "histories")
_SIMULATED_NOTE = " Rows marked simulated ran on timers in place of the models, with Ray, Redis and the bank real."


class _CellFile(Settings):
    format: Literal[1] = 1
    values: Row
    curves: dict[str, list[tuple[float, float]]]
    config: dict[str, Any]
    workload: dict[str, Any]


class StudyDirectory:
    def __init__(self, path: Path, study: Study) -> None:
        self._path = path
        self._study = study
        self._cells_directory = path / "cells"
        if not self._cells_directory.is_dir() and (
            existing_outputs := [name for name in _OUTPUT_NAMES if (path / name).exists()]
        ):
            raise InputError(
                f"{path} is not a study directory, but contains {existing_outputs[0]}. Choose another directory."
            )
        self._cells_directory.mkdir(exist_ok=True)
        self._cell_files = {
            cell.id: self._read_cell_file(cell) for cell in study.cells if self._get_cell_path(cell).exists()
        }

    def list_pending_cells(self) -> list[Cell[Any]]:
        """A cell that two sweeps share is measured once."""
        return list({cell.id: cell for cell in self._study.cells if cell.id not in self._cell_files}.values())

    def save_measurement(self, cell: Cell[Any], measurement: Measurement) -> None:
        cell_file = _CellFile(
            values=measurement.values,
            curves={name: list(curve) for name, curve in measurement.curves.items()},
            config=cell.config.model_dump(mode="json"),
            workload=cell.workload.model_dump(mode="json"),
        )
        write_durably(self._get_cell_path(cell), cell_file.model_dump_json(indent=1).encode())
        self._cell_files[cell.id] = cell_file

    def write_outputs(self) -> list[Row]:
        """Writes the tables and the report of the cells measured so far, and returns their rows."""
        kind = self._study.kind
        results = [
            CellResult(cell, cell_file.values, cell_file.curves)
            for cell in self._study.cells
            if (cell_file := self._cell_files.get(cell.id))
        ]
        rows = _align_columns(
            [
                self._build_labels(result.cell) | {"projected": False} | values
                for result in results
                for values in (result.values, *kind.compute_projections(result))
            ]
        )
        points = [
            self._build_labels(result.cell) | {"curve": name, "x": x, "y": y}
            for result in results
            for name, curve in result.curves.items()
            for x, y in curve
        ]
        write_durably(self._path / "results.json", json.dumps(rows, indent=1).encode())
        write_durably(self._path / "results.csv", to_csv(rows))
        write_durably(self._path / "curves.csv", to_csv(points))
        sweeps = itertools.groupby(results, lambda result: result.cell.sweep)
        charts = [chart for _, sweep in sweeps for chart in kind.build_charts(list(sweep)) if chart.series]
        description = kind.description + _SIMULATED_NOTE * any(row["simulated"] for row in rows)
        if len(results) < len(self._study.cells):
            description += f" Unfinished: {len(results)} of {len(self._study.cells)} cells have been measured."
        write_study_report(self._path, kind.title, description, charts, rows)
        return rows

    def _build_labels(self, cell: Cell[Any]) -> Row:
        keys = {key: cell.get_value(key) for key in self._study.columns}
        return {"sweep": cell.sweep, **keys, "cell": cell.id, "simulated": cell.config.simulation.enabled}

    def _get_cell_path(self, cell: Cell[Any]) -> Path:
        return self._cells_directory / f"{cell.id}.json"

    def _read_cell_file(self, cell: Cell[Any]) -> _CellFile:
        try:
            return _CellFile.model_validate_json(self._get_cell_path(cell).read_bytes())
        except ValidationError:
            raise InputError(
                f"{self._get_cell_path(cell)} is damaged, or from a later release. Delete it to remeasure that cell."
            ) from None


def _align_columns(rows: Sequence[Row]) -> list[Row]:
    columns = dict.fromkeys(itertools.chain(*rows))
    return [{column: row.get(column) for column in columns} for row in rows]


def to_csv(rows: Sequence[Row]) -> bytes:
    """All `rows` must have the same columns."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, line) for line in [*rows[:1], *(row.values() for row in rows)])
    return text.getvalue().encode()


def _escape_formula(value: Value) -> Value:
    """Prefixes formula-like text with an apostrophe, so that a spreadsheet does not evaluate it."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
