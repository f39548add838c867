"""Measures the cells that have no result in the study directory."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config import Config
from ..services.start import start_services
from ..storage.metrics_log import Status, StatusCallback, ignore_status
from ..storage.run_directory import RunDirectory
from .base import Cell, Row, StudyContext
from .plan import Study
from .results import StudyDirectory


def run_study(study: Study, out: Path | str, watch: StatusCallback = ignore_status) -> list[Row]:
    """Returns the rows of `results.json`. A study that is stopped, or fails, still reports what it has measured."""
    output_directory = RunDirectory(out)
    with output_directory.hold_lock():
        study_directory = StudyDirectory(output_directory.path, study)
        try:
            if pending_cells := study_directory.list_pending_cells():
                with start_services(pending_cells[0].config.cluster):
                    asyncio.run(
                        _measure_cells(
                            study, pending_cells, study_directory, StudyContext(output_directory.path, watch)
                        )
                    )
        finally:
            rows = study_directory.write_outputs()
        return rows


async def _measure_cells(
    study: Study, pending_cells: Sequence[Cell[Any]], study_directory: StudyDirectory, context: StudyContext
) -> None:
    groups: dict[str, tuple[Config, list[Cell[Any]]]] = {}
    for cell in pending_cells:
        config = study.kind.get_hive_config(cell)
        groups.setdefault(config.model_dump_json(), (config, []))[1].append(cell)
    cell_count = len({cell.id for cell in study.cells})
    done_count = cell_count - len(pending_cells)
    for config, cells in groups.values():
        context.watch(Status("Cells", done_count, cell_count, cells[0].sweep))
        async with study.kind.open(config, cells, context) as measure_cell:
            for cell in cells:
                context.watch(Status("Cells", done_count, cell_count, cell.sweep))
                study_directory.save_measurement(cell, await measure_cell(cell))
                done_count += 1
    context.watch(Status("Cells", done_count, cell_count))
