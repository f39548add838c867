"""CPU time and memory of this process and its descendants."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass

import psutil

COMPONENTS = ("driver", "agents", "shards", "engines", "composer", "redis", "ray")
# Ray names an actor's process after its class.
_COMPONENT_BY_TITLE = {
    "agentactor": "agents",
    "shard": "shards",
    "engine": "engines",
    "composer": "composer",
    "embedder": "composer",
}


@dataclass(frozen=True, slots=True)
class ProcessUsage:
    component: str
    cpu_seconds: float


def list_processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def get_cpu_usage() -> dict[int, ProcessUsage]:
    """Keyed by process id."""
    usage = {}
    for process in list_processes():
        with contextlib.suppress(psutil.Error):
            usage[process.pid] = ProcessUsage(_classify_process(process), sum(process.cpu_times()[:2]))
    return usage


def compute_cpu_deltas(before: dict[int, ProcessUsage], after: dict[int, ProcessUsage]) -> dict[str, list[float]]:
    """The CPU seconds of each process between `before` and `after`, grouped by component."""
    seconds_by_component = defaultdict(list)
    for pid, usage in after.items():
        seconds_by_component[usage.component].append(
            usage.cpu_seconds - (before[pid].cpu_seconds if pid in before else 0.0)
        )
    return seconds_by_component


def get_memory_megabytes() -> float:
    """Proportional set size, which counts a shared page once. Where the system has none, the unique set size."""
    total = 0
    for process in list_processes():
        with contextlib.suppress(psutil.Error):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total / 2**20


def _classify_process(process: psutil.Process) -> str:
    if process == psutil.Process():
        return "driver"
    if process.name().startswith(("redis", "valkey")):
        return "redis"
    title = next(iter(process.cmdline()), "").lower()
    actor = title.partition(".")[0] if title.startswith("ray::") else ""
    return next((component for substring, component in _COMPONENT_BY_TITLE.items() if substring in actor), "ray")
