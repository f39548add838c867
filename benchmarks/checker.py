"""How long the checker takes, from the file to the verdict, and how that grows with the history.

    python benchmarks/checker.py [--operations 100000]

The long histories are simulated. With LATENTHIVE_DATA set, the public etcd histories are checked too.
Prints one JSON row a line, and exits with 1 if a verdict is wrong or growth is far from linear.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from latenthive.memory_hierarchy.io.history_files import read_history, write_history
from latenthive.protocols.checker import check
from latenthive.protocols.history import Event

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from simulated_histories import SimulatedBank, generate_register_history

MAX_GROWTH = 2.0
"""The maximum ratio of time per operation between a history and one a quarter as long."""

# Name: the history generator, the level to check, and the expected verdict.
WORKLOADS: dict[str, tuple[Callable[[int], list[Event]], str, bool]] = {
    "bank, strong": (lambda n: SimulatedBank("strong").generate_history(n), "strong", True),
    "bank, causal": (lambda n: SimulatedBank("causal").generate_history(n), "causal", True),
    "bank, eventual held to strong": (lambda n: SimulatedBank("eventual").generate_history(n), "strong", False),
    "1 register, 32 sessions, distinct values": (lambda n: generate_register_history(n, unknown=0.01), "strong", True),
    "1 register, 5 sessions, 5 values": (lambda n: generate_register_history(n, sessions=5, values=5), "strong", True),
    "16 registers, 32 sessions, 5 values": (lambda n: generate_register_history(n, keys=16, values=5), "strong", True),
}


def time_check(path: Path, level: str) -> tuple[bool | None, float]:
    start_time = time.process_time()
    return check(read_history(path), level).ok, time.process_time() - start_time


def check_public_histories(directory: Path) -> bool:
    with open(directory / "verdicts.tsv") as file:
        expected = {row["file"]: row["linearizable"] == "true" for row in csv.DictReader(file, delimiter="\t")}
    results = {name: time_check(directory / name, "strong") for name in expected}
    correct_count = sum(results[name][0] is verdict for name, verdict in expected.items())
    seconds = sum(seconds for _, seconds in results.values())
    print(
        json.dumps(
            {"workload": "etcd", "files": len(expected), "right": correct_count, "cpu_seconds": round(seconds, 3)}
        )
    )
    return correct_count == len(expected)


def run_workload(name: str, operations: int, path: Path) -> bool:
    generate_history, level, expected = WORKLOADS[name]
    results = []
    for size in (operations // 4, operations):
        write_history(path, generate_history(size))
        results.append(time_check(path, level))
    (_, short_seconds), (ok, long_seconds) = results
    growth = long_seconds / short_seconds / 4
    row = {"workload": name, "operations": operations, "ok": ok, "cpu_seconds": round(long_seconds, 2)}
    print(json.dumps({**row, "cost_per_operation_against_a_quarter": round(growth, 2)}), flush=True)
    return ok is expected and growth <= MAX_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operations", type=int, default=100_000)
    operations = parser.parse_args().operations
    data_directory = os.environ.get("LATENTHIVE_DATA")
    passed = [check_public_histories(Path(data_directory) / "histories")] if data_directory else []
    with tempfile.TemporaryDirectory() as directory:
        passed += [run_workload(name, operations, Path(directory) / "history.jsonl") for name in WORKLOADS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
