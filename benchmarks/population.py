"""Turns per second through the real population, with simulated models of unlimited capacity.

Ray, Redis and the bank are real. The bank has 10,000 entries; turns draw from 10,000 questions by Zipf's law, read at
`strong`, and write after 1% of them. Memory is the proportional set size of every process, Ray and Redis included.
With --baseline, another checkout runs in turn, after the same number of warm-up turns.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from checkouts import CURRENT_CHECKOUT, make_environment

PROGRAM = """
import asyncio, json, sys
from latenthive.cluster.config import load_config
from latenthive.cluster.services.start import start_services
from latenthive.cluster.studies.scaling.study import measure_scale
from latenthive.cluster.studies.scaling.workload import ScalingWorkload
config = load_config(overrides=sys.argv[2:])
with start_services(config.cluster):
    print(json.dumps(asyncio.run(measure_scale(config, ScalingWorkload(**json.loads(sys.argv[1]))))))
"""
COLUMNS = {
    "agents": "d", "turns_per_second": ".0f", "latency_ms_p50": ".0f", "latency_ms_p99": ".0f",
    "search_hit_rate": ".1%", "latent_hit_rate": ".1%", "memory_mb": ".0f",
    **{f"{name}_cpu_ms": ".3f" for name in ("driver", "agents", "shards", "engines", "composer", "redis", "ray")},
}  # fmt: skip


def measure_checkout(checkout: Path, agent_count: int, options: argparse.Namespace) -> dict[str, Any]:
    workload = json.dumps({"warm_turns": options.warm_turns, "seconds": options.seconds})
    overrides = ["simulation.enabled=true", "team.name=solo", f"cluster.agent_actors={options.actors}", *options.set]
    with make_environment(checkout) as environment:
        command = [sys.executable, "-P", "-c", PROGRAM, workload, f"cluster.agents={agent_count}", *overrides]
        row = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    cells = (format(row[name] or 0, format_spec).rjust(len(name)) for name, format_spec in COLUMNS.items())
    print("current " if checkout == CURRENT_CHECKOUT else "baseline", *cells, sep="  ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", type=int, default=100_000)
    parser.add_argument("--actors", type=int, default=2, help="that host the agents")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout to compare with")
    parser.add_argument("--baseline-agents", type=int, default=10_000)
    parser.add_argument("--warm-turns", type=int, default=100_000, help="at least one for each agent is run")
    parser.add_argument("--seconds", type=float, default=15.0, help="that each population is measured for")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")
    options = parser.parse_args()
    print("Simulated models.\ncheckout", *COLUMNS, sep="  ")
    ratios = []
    for _ in range(options.repeats):
        rate = measure_checkout(CURRENT_CHECKOUT, options.agents, options)["turns_per_second"]
        if options.baseline:
            baseline_row = measure_checkout(options.baseline, options.baseline_agents, options)
            ratios.append(rate / baseline_row["turns_per_second"])
    if ratios:
        print(f"{fmean(ratios):.2f} times the baseline's turns per second ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    main()
