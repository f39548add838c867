"""Expands a study file into cells, and validates each one."""

import difflib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from ...protocols.codec import compute_digest
from ...protocols.errors import InputError
from ...protocols.settings import Settings
from ..config import Config, iterate_config_keys, read_toml
from .base import Cell, StudyKind
from .registry import STUDY_KINDS

MAX_CELLS = 10_000
_MAX_DEPTH = 8
_SERVICES = ("cluster.ray_address", "cluster.redis_url", "cluster.metrics_port")
_WORKLOAD = "workload."

_Grid = Mapping[str, Sequence[Any]]
"""The values that each key takes."""


class _Sweeps(Settings):
    all: dict[str, Any] = Field(default_factory=dict)
    sweeps: dict[str, dict[str, Any]] = Field(default_factory=dict)


class _StudyFile(_Sweeps):
    format: Literal[1] = 1
    study: str
    quick: _Sweeps | None = None


@dataclass(frozen=True)
class Study:
    kind: StudyKind[Any]
    cells: tuple[Cell[Any], ...]
    columns: tuple[str, ...]
    """Every key that the file or an override sets."""


def resolve_study_file(source: str | Path) -> Path:
    """The path of the built-in study named `source`, or else `source` as a path."""
    if str(source) in STUDY_KINDS:
        return Path(__file__).with_name(f"{source}.toml")
    if not Path(source).is_file():
        raise InputError(f"{source} is neither a built-in study nor a file. Choose from {', '.join(STUDY_KINDS)}.")
    return Path(source)


def plan_study(
    source: str | Path, overrides: Sequence[str] = (), *, quick: bool = False, sweeps: Sequence[str] = ()
) -> Study:
    """In increasing precedence: `all`, `quick.all`, the sweep, its case, `overrides`. `sweeps` selects by name."""
    file = _read_study_file(resolve_study_file(source))
    if file.study not in STUDY_KINDS:
        raise InputError(f"{source} has study = {file.study!r:.40}. Choose from {', '.join(STUDY_KINDS)}.")
    if quick and file.quick is None:
        raise InputError(f"{source} has no [quick] table. Add one, or leave out --quick.")
    kind, quick_tables = STUDY_KINDS[file.study], file.quick if quick and file.quick else _Sweeps()
    common_values = dict(_flatten_table(file.all)) | dict(_flatten_table(quick_tables.all))
    override_values = dict(map(_parse_override, overrides))
    tables = quick_tables.sweeps or file.sweeps or {file.study: {}}
    if unknown_sweeps := [name for name in sweeps if name not in tables]:
        raise InputError(f"There is no sweep {unknown_sweeps[0]!r:.40}. Choose from {', '.join(tables)}.")

    grids = {
        name: _build_grids(kind, name, table, common_values, override_values)
        for name, table in tables.items()
        if name in sweeps or not sweeps
    }
    all_grids = [grid for cases in grids.values() for grid in cases.values()]
    if (cell_count := sum(math.prod(map(len, grid.values())) for grid in all_grids)) > MAX_CELLS:
        raise InputError(f"The study has {cell_count} cells, and the limit is {MAX_CELLS}. Split it.")
    cells = tuple(cell for name, cases in grids.items() for cell in _build_cells(file.study, name, cases))
    for key in _SERVICES:
        if len({cell.get_value(key) for cell in cells}) > 1:
            raise InputError(f"{key} cannot vary within a study. Run one study for each value.")
    column_names = dict.fromkeys(["case", "seed", *itertools.chain(*all_grids)])
    return Study(kind, cells, tuple(key for key in column_names if key not in _SERVICES))


def _read_study_file(path: Path) -> _StudyFile:
    try:
        return _StudyFile.model_validate(read_toml(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f"{path} is not a study file, at {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}. "
            'Write study = "KIND", and put the other keys under [all] and [sweeps.NAME].'
        ) from None


def _flatten_table(table: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and len(path) < _MAX_DEPTH:
            yield from _flatten_table(value, (*path, name))
        else:
            yield ".".join((*path, name)), value


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {key:.40} has no value. Write it as key=value, such as seed=[0,1,2].")
    try:
        return key, tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{", '"')) else text
    except ValueError, RecursionError:
        raise InputError(f'The value of {key} is not valid TOML. Write a list as ["a", "b"].') from None


def _list_choices(kind: StudyKind[Any], key: str, value: Any) -> list[Any]:
    """A list is an axis, unless it is a valid value for `key`. An empty string unsets the key."""
    field = dict([*iterate_config_keys(), *iterate_config_keys(kind.workload, _WORKLOAD)]).get(key)
    choices = value if isinstance(value, list) and not (field and _is_valid_value(field.annotation, value)) else [value]
    if not choices:
        raise InputError(f"{key} is an empty list. Give it at least one value.")
    return [None if choice == "" else choice for choice in choices]


def _is_valid_value(annotation: Any, value: Any) -> bool:
    try:
        TypeAdapter(annotation).validate_python(value)
    except ValidationError:
        return False
    return True


def _build_grids(
    kind: StudyKind[Any],
    sweep: str,
    table: Mapping[str, Any],
    common_values: Mapping[str, Any],
    override_values: Mapping[str, Any],
) -> dict[str | None, _Grid]:
    """Returns one grid for each of the sweep's cases."""
    cases = table.get("cases", {None: {}})
    if not (cases and isinstance(cases, dict) and all(isinstance(case, dict) for case in cases.values())):
        raise InputError(f'The cases of the sweep {sweep!r:.40} must be tables, such as "k 1" = {{ memory.k = 1 }}.')
    sweep_values, grids = dict(_flatten_table({key: value for key, value in table.items() if key != "cases"})), {}
    for name, case in cases.items():
        case_values = sweep_values | dict(_flatten_table(case))
        # The sweep's keys come first, so that they vary slowest.
        grids[name] = {
            key: _list_choices(kind, key, value)
            for key, value in {**case_values, **common_values, **case_values, **override_values}.items()
        }
    return grids


def _build_cells(study: str, sweep: str, cases: Mapping[str | None, _Grid]) -> list[Cell[Any]]:
    varied_keys = [
        key for grid in cases.values() for key, choices in grid.items() if len(choices) > 1 and key != "seed"
    ]
    axes = ("case",) * (None not in cases) + tuple(dict.fromkeys(varied_keys))
    cells: dict[tuple[str | None, str], Cell[Any]] = {}
    for case, grid in cases.items():
        for combination in itertools.product(*grid.values()):
            try:
                cell = Cell(
                    sweep, case, axes, *_build_settings(STUDY_KINDS[study], dict(zip(grid, combination, strict=True)))
                )
                settings = cell.config.model_dump_json(), cell.workload.model_dump_json()
                id = compute_digest(study, *settings, STUDY_KINDS[study].validate_cell(cell))
            except InputError as error:
                raise InputError(f"In the sweep {sweep!r:.40}: {error}") from None
            cells[case, id] = replace(cell, id=id)
    return list(cells.values())


def _build_settings(kind: StudyKind[Any], values: Mapping[str, Any]) -> tuple[Config, Settings]:
    workload_values = {key.removeprefix(_WORKLOAD): value for key, value in values.items() if key.startswith(_WORKLOAD)}
    workload = _build_workload(kind, workload_values)
    config = kind.build_config(workload, {key: value for key, value in values.items() if not key.startswith(_WORKLOAD)})
    config.check_plugins()
    return config, workload


def _build_workload(kind: StudyKind[Any], values: Mapping[str, Any]) -> Settings:
    try:
        return kind.workload.model_validate(values)
    except ValidationError as error:
        first_error, known_fields = error.errors()[0], kind.workload.model_fields
        name = str(first_error["loc"][0])
        if first_error["type"] != "extra_forbidden":
            raise InputError(
                f"Bad value {_WORKLOAD}{name} = {first_error['input']!r:.60}: {first_error['msg']}."
            ) from None
        close_matches = difflib.get_close_matches(name, known_fields, n=1)
        remedy = (
            f"Did you mean {_WORKLOAD}{close_matches[0]}?"
            if close_matches
            else f"Choose from {', '.join(known_fields)}."
        )
        raise InputError(f"Unknown key {_WORKLOAD}{name}. {remedy}") from None
