"""Charts of any sweep: its last numeric key is the x axis, its other keys define the series, and seeds are pooled."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from ..report.charts import Chart, Series
from .base import Cell, CellResult

SEED_INTERVAL_NOTE = "Bars are 95% intervals of one run, widened to span the seeds."
_LOG_SPAN = 16
"""An axis whose largest value is this many times its smallest is logarithmic."""
_FRACTION_SUFFIXES = ("accuracy", "_rate", "_share", "_saved")
"""Suffixes of the columns that hold a fraction."""


def build_sweep_chart(
    sweep: Sequence[CellResult[Any]], column: str, y: str, note: str = "", independent: bool = False
) -> Chart:
    """Charts `column` against the sweep's x axis, aggregated by `pool_seeds`."""
    axes = sweep[0].cell.axes
    numeric_keys = [key for key in axes if all(type(result.cell.get_value(key)) in (int, float) for result in sweep)]
    x_key = (numeric_keys or axes or [""])[-1]
    points: dict[str, dict[Any, list[CellResult[Any]]]] = defaultdict(lambda: defaultdict(list))
    for result in sweep:
        if result.values.get(column) is not None:
            x_value = result.cell.get_value(x_key) if x_key else result.cell.sweep
            points[format_cell_label(result.cell, x_key) or y][x_value if numeric_keys else str(x_value)].append(result)
    series = []
    for name, by_x in points.items():
        xs = sorted(by_x) if numeric_keys else list(by_x)
        ys, lows, highs = zip(*(pool_seeds(by_x[x], column, independent) for x in xs), strict=True)
        band = (lows, highs) if lows != highs else ((), ())
        series.append(Series(name, tuple(xs), ys, *band))
    x_values = [x for by_x in points.values() for x in by_x] if numeric_keys else []
    log_x = bool(x_values) and 0 < _LOG_SPAN * min(x_values) <= max(x_values)
    kind = "line" if numeric_keys else "bar"
    percent = column.endswith(_FRACTION_SUFFIXES)
    return Chart(
        format_chart_title(sweep, y),
        x_key,
        y,
        tuple(series),
        kind,
        log_x=log_x,
        note=append_simulation_note(sweep, note),
        percent=percent,
    )


def build_curve_chart(
    sweep: Sequence[CellResult[Any]], curve: str, x: str, y: str, note: str = "", **style: Any
) -> Chart:
    """A series for each combination of the sweep's keys, with the mean over the seeds at each x."""
    points: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in sweep:
        for x_value, value in result.curves.get(curve, ()):
            points[format_cell_label(result.cell) or y][x_value].append(value)
    series = (
        Series(name, tuple(sorted(by_x)), tuple(fmean(by_x[x_value]) for x_value in sorted(by_x)))
        for name, by_x in points.items()
    )
    return Chart(
        format_chart_title(sweep, f"{y} by {x.lower()}"),
        x,
        y,
        tuple(series),
        note=append_simulation_note(sweep, note),
        **style,
    )


def group_by_label(sweep: Iterable[CellResult[Any]]) -> dict[str, list[CellResult[Any]]]:
    """Groups results that differ only in seed, keyed by label."""
    seeds = defaultdict(list)
    for result in sweep:
        seeds[format_cell_label(result.cell) or result.cell.sweep].append(result)
    return seeds


def compute_column_mean(results: Iterable[CellResult[Any]], column: str) -> float:
    return fmean(_get_numeric_values(results, column))


def format_cell_label(cell: Cell[Any], excluded_key: str = "") -> str:
    key_values = [(key.rpartition(".")[2], cell.get_value(key)) for key in cell.axes if key != excluded_key]
    return ", ".join(value if isinstance(value, str) else f"{name} {value}" for name, value in key_values)


def format_chart_title(sweep: Sequence[CellResult[Any]], subject: str) -> str:
    return f"{subject} ({sweep[0].cell.sweep})"


def append_simulation_note(sweep: Iterable[CellResult[Any]], note: str) -> str:
    return (note + " Simulated models." * any(result.cell.config.simulation.enabled for result in sweep)).strip()


def pool_seeds(seeds: Sequence[CellResult[Any]], column: str, independent: bool = False) -> tuple[float, float, float]:
    """The mean over the seeds and a band: the column's interval if it has one, or else the range over the seeds.

    Intervals narrow with more seeds only if these are `independent`, which those that share test tasks are not.
    """
    values = _get_numeric_values(seeds, column)
    mean_value = fmean(values)
    if f"{column}_low" not in seeds[0].values:
        return mean_value, min(values), max(values)
    if not independent:
        # One run's interval excludes the variance of training between seeds.
        return (
            mean_value,
            min(compute_column_mean(seeds, f"{column}_low"), *values),
            max(compute_column_mean(seeds, f"{column}_high"), *values),
        )
    lower_margin, upper_margin = (
        math.dist(values, _get_numeric_values(seeds, f"{column}_{end}")) / len(values) for end in ("low", "high")
    )
    return mean_value, mean_value - lower_margin, mean_value + upper_margin


def _get_numeric_values(results: Iterable[CellResult[Any]], column: str) -> list[float]:
    return [value for result in results if isinstance(value := result.values.get(column), int | float)]
