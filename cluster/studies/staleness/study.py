"""The staleness study: which cells share a hive, and its charts."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from ....actors.runtime.rpc import spawn_actor
from ....actors.tasks.builtin import TOPICS
from ....protocols.errors import InputError
from ...config import Config
from ...deployment.actor_pool import ActorPool
from ...hive import Hive
from ...report.charts import Chart, Series
from ...services.placement import pin_to_node
from ...services.start import start_services
from ..base import Cell, CellResult, MeasureCell, Measurement, StudyContext, StudyKind
from ..hives import create_isolated_hive, get_training_directory, reset_config_keys
from ..plots import (
    build_curve_chart,
    build_sweep_chart,
    compute_column_mean,
    format_chart_title,
    group_by_label,
    pool_seeds,
)
from .agents import StalenessAgents
from .analysis import analyse_trial
from .trial import get_population_size, run_trial
from .workload import StalenessWorkload

MAX_OPERATIONS = 2_000_000
"""A cell's history is merged and checked in memory."""
_PER_CELL_KEYS = ("seed", "consistency.", "cache.", "faults.", "cluster.agent", "memory.retrieval")
_INTERVAL_NOTE = "With 95% intervals, by batch means."


class StalenessStudy(StudyKind[StalenessWorkload]):
    title = "What staleness costs"
    description = (
        "Agents read while others rewrite the same topics. A read is stale if its version misses a write that was "
        "acknowledged before it began, and it differed if a fresh read would have recalled other runs. Both come "
        "from the recorded history."
    )
    summary_columns = ("stale_read_rate", "closed_form", "differed_rate", "accuracy", "latency_ms_p50", "violations")
    workload = StalenessWorkload

    def validate_cell(self, cell: Cell[StalenessWorkload]) -> str:
        config, workload = cell.config, cell.workload
        if config.memory.design == "none":
            raise InputError("memory.design is none, which reads nothing that could be stale. Choose another.")
        if not config.simulation.enabled and workload.topics > len(TOPICS):
            raise InputError(
                f"workload.topics is {workload.topics}, and the built-in task has {len(TOPICS)}. Lower it."
            )
        operation_count = workload.seconds * (get_population_size(config)[0] * workload.read_rate + workload.write_rate)
        if operation_count > MAX_OPERATIONS:
            raise InputError(
                f"A cell would record {operation_count:.0f} operations, and the limit is {MAX_OPERATIONS}. "
                "Lower workload.seconds or the rates, and add seeds."
            )
        return ""

    def get_hive_config(self, cell: Cell[StalenessWorkload]) -> Config:
        config = reset_config_keys(cell.config, *_PER_CELL_KEYS)
        if config.simulation.enabled:
            return reset_config_keys(config, "team.", "memory.")
        # Text-based designs need no training, so they share one hive.
        return (
            config
            if config.trains_composer
            else reset_config_keys(config, "memory.k").override({"memory.design": "text"})
        )

    @contextlib.asynccontextmanager
    async def open(
        self, config: Config, cells: Sequence[Cell[StalenessWorkload]], context: StudyContext
    ) -> AsyncIterator[MeasureCell[StalenessWorkload]]:
        needs_training = config.trains_composer and not config.simulation.enabled
        history_directory = context.output_directory / "histories"
        history_directory.mkdir(exist_ok=True)
        async with Hive(
            get_training_directory(context, config) if needs_training else None, config, watch=context.watch
        ) as hive:
            await (hive.train("builtin:train") if needs_training else hive.versions.publish())
            # On the driver's node the actors share its clock and disk. A restart would lose the cell's state.
            options = {
                "timeout": 7200 + config.cluster.deadline,
                "max_restarts": 0,
                **pin_to_node(hive.deployment.nodes[0]),
            }
            actor_pool = ActorPool(lambda _: spawn_actor(StalenessAgents, label="A study's agent", **options))
            with contextlib.closing(actor_pool), start_services(config.cluster) as services:

                async def measure_cell(cell: Cell[StalenessWorkload]) -> Measurement:
                    _, cache_count = get_population_size(cell.config)
                    await actor_pool.resize(max(cache_count, len(actor_pool.members)))
                    actors = [member.actor for member in actor_pool.members[:cache_count]]
                    cell_hive = await create_isolated_hive(hive, cell.config, context)
                    history_path = history_directory / f"{cell.id}.jsonl"
                    return analyse_trial(
                        cell, await run_trial(cell_hive, cell.workload, actors, services.redis_url, history_path)
                    )

                yield measure_cell

    def build_charts(self, sweep: Sequence[CellResult[StalenessWorkload]]) -> list[Chart]:
        stale_chart = build_sweep_chart(sweep, "stale_read_rate", "Stale-read rate", _INTERVAL_NOTE, independent=True)
        predicted_series = build_sweep_chart(sweep, "closed_form", "Stale-read rate").series
        closed_form_series = [
            replace(line, name=f"{line.name}, closed form", dashed=True) for line in predicted_series if any(line.y)
        ]
        return [
            _build_accuracy_staleness_chart(sweep),
            build_sweep_chart(sweep, "accuracy", "Accuracy", _INTERVAL_NOTE, independent=True),
            replace(stale_chart, series=(*stale_chart.series, *closed_form_series)),
            build_sweep_chart(sweep, "differed_rate", "Reads whose memory differed", _INTERVAL_NOTE, independent=True),
            build_sweep_chart(sweep, "latency_ms_p50", "Median read latency, ms"),
            build_sweep_chart(sweep, "composer_calls_saved", "Composer calls saved"),
            build_curve_chart(sweep, "fresh_after_write", "Seconds since the last write", "Fresh reads", log_x=True),
            build_curve_chart(sweep, "age_seconds", "Age in seconds, at most", "Share of stale reads", log_x=True),
            build_curve_chart(sweep, "age_versions", "Age in versions, at most", "Share of stale reads", log_x=True),
        ]


def _build_accuracy_staleness_chart(sweep: Sequence[CellResult[StalenessWorkload]]) -> Chart:
    series = []
    for name, seeds in group_by_label(result for result in sweep if result.values.get("episodes")).items():
        accuracy, low, high = pool_seeds(seeds, "accuracy", independent=True)
        series.append(Series(name, (compute_column_mean(seeds, "differed_rate"),), (accuracy,), (low,), (high,)))
    subject = format_chart_title(sweep, "Accuracy against staleness")
    return Chart(
        subject,
        "Share of reads whose memory differed",
        "Accuracy",
        tuple(series),
        "scatter",
        note=_INTERVAL_NOTE,
        percent=True,
    )
