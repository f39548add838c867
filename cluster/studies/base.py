"""The StudyKind interface, and the records that it exchanges with the runner."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocols.settings import Settings
from ..config import Config, load_config
from ..report.charts import Chart
from ..storage.metrics_log import StatusCallback

Value = str | int | float | bool | None
Row = dict[str, Value]
"""One row of a results table, keyed by column name."""
Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Cell[W: Settings]:
    """One combination of a sweep's values."""

    sweep: str
    case: str | None
    axes: tuple[str, ...]
    """The keys that its sweep varies, in the file's order, without `seed`. `case` counts as one."""
    config: Config
    workload: W
    id: str = ""
    """A digest of every input of its measurement."""

    def get_value(self, key: str) -> Value:
        value: Any = self if key == "case" or key.startswith("workload.") else self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        return " + ".join(map(str, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Measurement:
    values: Row
    curves: Mapping[str, Curve] = field(default_factory=dict)


@dataclass(frozen=True)
class CellResult[W: Settings]:
    cell: Cell[W]
    values: Row
    curves: Mapping[str, Curve]


@dataclass(frozen=True)
class StudyContext:
    output_directory: Path
    """The study's output directory."""
    watch: StatusCallback


type MeasureCell[W: Settings] = Callable[[Cell[W]], Awaitable[Measurement]]


class StudyKind[W: Settings](ABC):
    title: str
    description: str
    summary_columns: tuple[str, ...]
    """The columns that the command prints."""
    workload: type[W]
    """The study-specific settings, written as `workload.NAME` in a study file."""

    def build_config(self, workload: W, overrides: Mapping[str, Any]) -> Config:
        return load_config(overrides=overrides)

    def validate_cell(self, cell: Cell[W]) -> str:
        """Raises InputError if `cell` cannot run, before any service starts. Returns a digest of its input files."""
        return ""

    @abstractmethod
    def get_hive_config(self, cell: Cell[W]) -> Config:
        """Cells for which this is equal are measured in one `open` block, so that models load and train once."""

    @abstractmethod
    def open(
        self, config: Config, cells: Sequence[Cell[W]], context: StudyContext
    ) -> AbstractAsyncContextManager[MeasureCell[W]]: ...

    def compute_projections(self, result: CellResult[W]) -> list[Row]:
        """Rows extrapolated from the measured `result`."""
        return []

    @abstractmethod
    def build_charts(self, sweep: Sequence[CellResult[W]]) -> list[Chart]:
        """Builds the charts for the results of one sweep."""
