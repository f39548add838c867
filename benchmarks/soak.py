"""Memory, and bytes written to disk per turn, over a long run of population.py's workload. Models are simulated."""

import argparse
import asyncio
import contextlib

import psutil

from latenthive.cluster import Hive
from latenthive.cluster.studies.scaling.usage import get_memory_megabytes, list_processes
from latenthive.cluster.studies.scaling.workload import LoadGenerator, ScalingWorkload

INTERVAL_COUNT = 10


def count_written_bytes() -> int:
    byte_count = 0
    for process in list_processes():
        with contextlib.suppress(psutil.Error):
            byte_count += process.io_counters().write_bytes
    return byte_count


async def run_soak_test(minutes: float, overrides: list[str]) -> None:
    defaults = ["simulation.enabled=true", "team.name=solo", "cluster.agents=100000", "cluster.agent_actors=2"]
    async with Hive(overrides=[*defaults, *overrides]) as hive:
        load = LoadGenerator(hive, ScalingWorkload(seconds=60 * minutes / INTERVAL_COUNT))
        await load.warm_up()
        print("minute  turns  memory_mb  bytes_written_per_turn")
        for interval in range(1, INTERVAL_COUNT + 1):
            initial_byte_count = count_written_bytes()
            turn_count = len((await load.measure_load()).latencies)
            bytes_per_turn = (count_written_bytes() - initial_byte_count) / turn_count
            minute = minutes * interval / INTERVAL_COUNT
            print(f"{minute:6.1f}  {turn_count}  {get_memory_megabytes():.0f}  {bytes_per_turn:.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")
    options = parser.parse_args()
    asyncio.run(run_soak_test(options.minutes, options.set))


if __name__ == "__main__":
    main()
