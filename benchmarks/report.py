"""How long the report of a long run takes to build, and how large it is.

    python benchmarks/report.py [--operations 100000]

The histories are simulated: one satisfies its level, and in the other most reads are anomalies, all of them marked.
Each report is built by a new process, imports included. Prints one JSON row a line, and exits with 1 if a report
takes 10 s of CPU time or has 10 MB.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from latenthive.cluster.config import Config
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.memory_hierarchy.io.history_files import write_history

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from simulated_histories import SimulatedBank

MAX_SECONDS = 10.0
MAX_MEGABYTES = 10.0
PROGRAM = "import typer; from latenthive.cluster.commands.report import generate_report; typer.run(generate_report)"


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_report(simulated_level: str, operations: int, run_directory: RunDirectory) -> bool:
    events = SimulatedBank(simulated_level, k=5).generate_history(operations)
    for event in events:
        if "level" in event:
            event["level"] = {"name": "strong"}
    write_history(run_directory.history, events)
    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    subprocess.run(
        [sys.executable, "-c", PROGRAM, run_directory.path], check=True, stdout=subprocess.DEVNULL, timeout=600
    )
    seconds, cpu_seconds = time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds
    megabytes = run_directory.report.stat().st_size / 1e6
    row = {"history": f"{simulated_level}, held to strong", "operations": operations, "megabytes": round(megabytes, 2)}
    print(json.dumps({**row, "seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}), flush=True)
    return cpu_seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operations", type=int, default=100_000)
    operations = parser.parse_args().operations
    with tempfile.TemporaryDirectory() as path:
        run_directory = RunDirectory(path)
        run_directory.save_config(Config())
        passed = [
            measure_report(simulated_level, operations, run_directory) for simulated_level in ("strong", "eventual")
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
