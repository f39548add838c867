"""The scaling study: a new hive for each cell, and projections from what it measured."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from statistics import fmean

from ....memory_hierarchy.cache.faults import flush_redis
from ...config import Config
from ...hive import Hive
from ...report.charts import Chart, Series
from ...services.start import start_services
from ..base import Cell, CellResult, MeasureCell, Measurement, Row, StudyContext, StudyKind
from ..plots import append_simulation_note, build_sweep_chart, compute_column_mean, format_chart_title, group_by_label
from .measure import measure_population
from .workload import ScalingWorkload


class ScalingStudy(StudyKind[ScalingWorkload]):
    title = "How latenthive scales"
    description = (
        "Agents take turns as fast as they are served. Memory is the proportional set size of every process that the "
        "study started. Rows marked projected were not run: they are worked out from a measured row's service times."
    )
    summary_columns = ("turns_per_second", "latency_ms_p95", "latent_hit_rate", "memory_mb", "bottleneck")
    workload = ScalingWorkload

    def get_hive_config(self, cell: Cell[ScalingWorkload]) -> Config:
        return Config()  # No hive is shared, since caches and memory would carry over from cell to cell.

    @contextlib.asynccontextmanager
    async def open(
        self, config: Config, cells: Sequence[Cell[ScalingWorkload]], context: StudyContext
    ) -> AsyncIterator[MeasureCell[ScalingWorkload]]:
        async def measure_cell(cell: Cell[ScalingWorkload]) -> Measurement:
            return Measurement(await measure_scale(cell.config, cell.workload))

        yield measure_cell

    def compute_projections(self, result: CellResult[ScalingWorkload]) -> list[Row]:
        max_engines = result.cell.workload.project_to
        engine_counts = (
            sorted({*(1 << power for power in range(max_engines.bit_length())), max_engines}) if max_engines else []
        )
        return [project_throughput(result, engine_count) for engine_count in engine_counts]

    def build_charts(self, sweep: Sequence[CellResult[ScalingWorkload]]) -> list[Chart]:
        projected_series = []
        for name, seeds in group_by_label(sweep).items():
            if rows_by_engine_count := list(zip(*map(self.compute_projections, seeds), strict=True)):
                x, y = (
                    tuple(fmean(float(row[column] or 0) for row in rows) for rows in rows_by_engine_count)
                    for column in ("engines", "turns_per_second")
                )
                projected_series.append(Series(f"{name}, projected", x, y, dashed=True))
        note = append_simulation_note(sweep, "A projection from measured service times, not a measurement.")
        return [
            build_sweep_chart(sweep, "turns_per_second", "Turns per second", "Bands span the seeds."),
            build_sweep_chart(sweep, "latency_ms_p95", "Turn latency, 95th percentile, ms"),
            build_sweep_chart(sweep, "memory_mb", "Memory, MB"),
            Chart(
                format_chart_title(sweep, "Projection"),
                "GPUs",
                "Turns per second",
                tuple(projected_series),
                "line",
                True,
                True,
                note,
            ),
        ]


async def measure_scale(config: Config, workload: ScalingWorkload) -> Row:
    """Call it inside `start_services`, or it starts Ray and Redis for this one measurement."""
    async with Hive(None, config) as hive:
        if config.cluster.redis_url is None:
            with start_services(config.cluster) as services:
                await flush_redis(services.redis_url)  # Keys of earlier cells would count as this cell's memory.
        await hive.versions.publish()
        return await measure_population(hive, workload)


def project_throughput(result: CellResult[ScalingWorkload], engine_count: int) -> Row:
    """Throughput is at most each resource's capacity over its time per turn. Queueing and the network are left out."""
    core_count, shard_count = engine_count * result.cell.workload.cores_per_gpu, compute_column_mean([result], "shards")

    def get_seconds_per_turn(*columns: str) -> float:
        return sum(compute_column_mean([result], column) for column in columns) / 1000

    seconds = {
        "engines": get_seconds_per_turn("engine_busy_ms") / engine_count,
        "composer": get_seconds_per_turn("composer_busy_ms") / result.cell.config.cluster.composers,
        "driver": get_seconds_per_turn("driver_cpu_ms"),
        "redis": get_seconds_per_turn("redis_cpu_ms"),
        "shards": get_seconds_per_turn("shards_cpu_ms") / shard_count,
        "cores": get_seconds_per_turn("agents_cpu_ms", "shards_cpu_ms", "ray_cpu_ms") / core_count,
    }
    bottleneck = max(seconds, key=seconds.__getitem__)
    rate = 1 / seconds[bottleneck] if seconds[bottleneck] else None
    return {
        "projected": True,
        "engines": engine_count,
        "shards": round(shard_count),
        "turns_per_second": rate,
        "bottleneck": bottleneck,
    }
