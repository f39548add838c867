"""Measures one population, and identifies its bottleneck."""

import os
from collections import Counter
from dataclasses import dataclass

from ....actors.runtime.concurrency import gather_or_cancel
from ....memory_hierarchy.memory import MemoryStats
from ...async_hive import AsyncHive
from ..base import Row
from ..measures import compute_percentiles, compute_ratio
from .usage import COMPONENTS, ProcessUsage, compute_cpu_deltas, get_cpu_usage, get_memory_megabytes
from .workload import LoadGenerator, ScalingWorkload

SATURATION_THRESHOLD = 0.7
"""If every resource's utilisation is below this, throughput is limited by the number of turns in flight."""


@dataclass(frozen=True, slots=True)
class _Counters:
    caches: list[MemoryStats]
    engine_seconds: float
    composer_seconds: float
    cpu: dict[int, ProcessUsage]


async def measure_population(hive: AsyncHive, workload: ScalingWorkload) -> Row:
    load = LoadGenerator(hive, workload)
    await load.warm_up()
    before = await _read_counters(hive)
    load_result = await load.measure_load()
    after = await _read_counters(hive)

    turn_count, seconds, deployment = len(load_result.latencies), load_result.seconds, hive.deployment
    searches, latent_count, composer_calls = Counter[str](), 0, 0
    for old, new in zip(before.caches, after.caches, strict=True):
        searches.update({tier: count - old.searches.get(tier, 0) for tier, count in new.searches.items()})
        latent_count += sum(new.latents.values()) - sum(old.latents.values())
        composer_calls += new.composer_calls - old.composer_calls
    engine_seconds = after.engine_seconds - before.engine_seconds
    composer_seconds = after.composer_seconds - before.composer_seconds
    if (simulation := hive.config.simulation).enabled:
        engine_seconds = compute_ratio(turn_count * simulation.turn_seconds, simulation.engine_capacity or 0) or 0.0
        composer_seconds = (
            compute_ratio(composer_calls * simulation.compose_seconds, simulation.composer_capacity or 0) or 0.0
        )

    cpu, engine_count = compute_cpu_deltas(before.cpu, after.cpu), len(deployment.engines.members)
    cpu_totals = {component: sum(cpu[component]) for component in COMPONENTS}
    # An event loop has one core at most.
    busy_seconds = {component: max(cpu[component], default=0.0) for component in COMPONENTS}
    busy_seconds |= {"engines": engine_seconds / engine_count, "composer": composer_seconds}
    if simulation.enabled:
        busy_seconds = {component: max([busy_seconds[component], *cpu[component]]) for component in COMPONENTS}
    core_count = max(1, min(deployment.nodes[0].cpus, os.cpu_count() or 1))
    busy_seconds[f"cores, mostly {max(cpu_totals, key=cpu_totals.__getitem__)}"] = sum(cpu_totals.values()) / core_count
    busiest_resource = max(busy_seconds, key=busy_seconds.__getitem__)
    return {
        "agents": hive.population.size,
        "actors": len(deployment.agents.members),
        "engines": engine_count,
        "shards": len(deployment.bank.shards),
        "in_flight": load.in_flight,
        "turns": turn_count,
        "writes": load_result.write_count,
        "turns_per_second": turn_count / seconds,
        **compute_percentiles("latency_ms", load_result.latencies, 1000),
        "search_hit_rate": compute_ratio(searches.total() - searches["bank"], searches.total()),
        "latent_hit_rate": compute_ratio(max(0, latent_count - composer_calls), latent_count),
        "memory_mb": get_memory_megabytes(),
        "bottleneck": busiest_resource
        if busy_seconds[busiest_resource] / seconds >= SATURATION_THRESHOLD
        else "turns in flight",
        "utilisation": busy_seconds[busiest_resource] / seconds,
        **{f"{component}_cpu_ms": compute_ratio(1000 * cpu_totals[component], turn_count) for component in COMPONENTS},
        "engine_busy_ms": compute_ratio(1000 * engine_seconds, turn_count),
        "composer_busy_ms": compute_ratio(1000 * composer_seconds, turn_count),
    }


async def _read_counters(hive: AsyncHive) -> _Counters:
    deployment, engine_seconds, composer_seconds = hive.deployment, 0.0, 0.0
    if not hive.config.simulation.enabled:
        engine_seconds = sum(
            stats.seconds
            for stats in await gather_or_cancel(member.actor.get_stats() for member in deployment.engines.members)
        )
        composer_seconds = await deployment.composers.get_busy_seconds()
    return _Counters(await hive.population.get_cache_stats(), engine_seconds, composer_seconds, get_cpu_usage())
