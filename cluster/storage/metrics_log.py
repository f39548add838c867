"""Reports a run's progress to a status callback, to `metrics.jsonl`, and to Ray's Prometheus exporter."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...memory_hierarchy.io.failures import get_remedy
from ...protocols.errors import ServiceError

GAUGES = {
    ("warm_start", "step"): ("warm_start_step", "Warm-start steps done"),
    ("warm_start", "loss"): ("warm_start_loss", "Cross-entropy of the last warm-start step"),
    ("lmpo", "step"): ("lmpo_step", "LMPO steps done"),
    ("lmpo", "rollouts_per_second"): ("rollouts_per_second", "Team runs trained on, a second"),
    ("lmpo", "mean_reward"): ("reward", "Mean reward of the last step's team runs"),
    ("lmpo", "lag"): ("lag", "Steps by which the last step's sampler was behind its learner"),
    ("lmpo", "hit_rate"): ("hit_rate", "Share of latents that cost no composer call"),
    ("lmpo", "version"): ("composer_version", "The composer version that the last step published"),
    ("validation", "mean_reward"): ("validation_reward", "Mean reward of the last validation"),
}
"""By stage and field of `metrics.jsonl`: the name after `ray_latenthive_`, and the help text."""


@dataclass(frozen=True, slots=True)
class Status:
    stage: str
    done: int
    total: int
    note: str = ""


StatusCallback = Callable[[Status], None]


def ignore_status(status: Status) -> None:
    pass


def append_metrics(path: Path, stage: str, step: int, **values: Any) -> None:
    try:
        with path.open("a") as file:
            # The leading newline terminates a row that a crash truncated.
            file.write(
                "\n" * _has_partial_last_line(path) + json.dumps({"stage": stage, "step": step, **values}) + "\n"
            )
    except OSError as error:
        raise ServiceError(f"Cannot write {path}: {error.strerror}. {get_remedy(error)}") from None
    _export_gauges(quote(os.fsencode(path.parent.name)), stage, {"step": step, **values})


def _export_gauges(run_tag: str, stage: str, values: dict[str, Any]) -> None:
    """`run_tag` must be ASCII, which Ray requires of metric tags."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return
    from ray.util.metrics import Gauge

    for field, value in values.items():
        if (stage, field) in GAUGES:
            name, description = GAUGES[stage, field]
            Gauge(f"latenthive_{name}", description, ("run",)).set(value, {"run": run_tag})


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """One row per stage and step. For a step that was repeated after a crash, the last row wins."""
    rows = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
            rows[row["stage"], row["step"]] = row
        except ValueError, KeyError, TypeError:
            continue  # Skip only the corrupt row.
    return list(rows.values())


def _has_partial_last_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read(1) not in (b"", b"\n")
