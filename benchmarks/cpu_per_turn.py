"""CPU microseconds per turn for each kind of process, in the real `collect` and `run` commands.

`collect` uses simulated models, and training a tiny random model, so the models' own figures say nothing about real
ones. Each command is measured between a fifth and nine tenths of its work, which leaves out start-up.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from checkouts import CURRENT_CHECKOUT, make_environment

sys.path.append(str(CURRENT_CHECKOUT / "tests"))
from tiny_models import save_tiny_embedder, save_tiny_model
from tiny_runs import COMMAND, write_tasks

TITLES = {"agent": "agents", "shard": "shards", "engine": "engines", "composer": "composers", "learner": "learners"}
KINDS = ("driver", *TITLES.values(), "redis", "other")
GROUP_SIZE, TURNS_PER_EPISODE = 8, 2
FILL_BANK = """
import sys
from latenthive.cluster import Hive
with Hive(sys.argv[1], overrides=sys.argv[2:]) as hive:
    hive.remember({f"stored {number}": "x" for number in range(2000)})
"""


def get_cpu_seconds(driver: psutil.Process) -> Counter[str]:
    seconds = Counter({"driver": sum(driver.cpu_times()[:2])})
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            title = process.cmdline()[0].lower().partition(".")[0]
            kinds = (kind for name, kind in TITLES.items() if title.startswith("ray::") and name in title)
            seconds["redis" if "redis" in process.name() else next(kinds, "other")] += sum(process.cpu_times()[:2])
    return seconds


def measure_command(
    label: str, arguments: list[object], environment: dict[str, str], count_turns: Callable[[], int], turn_count: int
) -> None:
    command = [*COMMAND, *map(str, arguments)]
    with tempfile.TemporaryFile() as log, psutil.Popen(command, env=environment, stdout=log, stderr=log) as driver:
        samples = []
        for share in (0.2, 0.9):
            while (completed_count := count_turns()) < share * turn_count:
                if driver.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{label} ended early:\n{log.read().decode()[-2000:]}")
                time.sleep(0.02)
            samples.append((completed_count, time.perf_counter(), get_cpu_seconds(driver)))
    (first_count, start_time, first_cpu), (last_count, end_time, last_cpu) = samples
    measured_count = last_count - first_count
    cells = (f"{1e6 * (last_cpu[kind] - first_cpu[kind]) / measured_count:9.0f}" for kind in KINDS)
    print(f"{label:44}{measured_count / (end_time - start_time):8.0f}", *cells, flush=True)


def measure_collect(label: str, environment: dict[str, str], directory: Path, shard_count: int) -> None:
    task_count, run_directory, rollouts = 1000, directory / "run", directory / "rollouts.jsonl"
    overrides = ["simulation.enabled=true", f"bank.shards={shard_count}", "cluster.agents=64", "cluster.agent_actors=2"]
    subprocess.run([sys.executable, "-P", "-c", FILL_BANK, run_directory, *overrides], env=environment, check=True)
    partial_path, line_count = Path(f"{rollouts}.partial"), 0
    partial_path.touch()
    with partial_path.open("rb") as partial_file:

        def count_turns() -> int:
            nonlocal line_count
            line_count += partial_file.read().count(b"\n")
            return line_count * TURNS_PER_EPISODE

        tasks = write_tasks(directory / "tasks.jsonl", range(task_count))
        arguments = ["collect", run_directory, "--tasks", tasks, "--rollouts", rollouts]
        turn_count = task_count * GROUP_SIZE * TURNS_PER_EPISODE
        measure_command(f"{label} collect, {shard_count} shards", arguments, environment, count_turns, turn_count)


def measure_training(label: str, environment: dict[str, str], directory: Path, groups_per_step: int) -> None:
    step_count, progress_path = max(10, 160 // groups_per_step), directory / "run" / "progress.json"
    turns_per_step = groups_per_step * GROUP_SIZE * TURNS_PER_EPISODE
    settings = {
        "model.name": save_tiny_model(directory / "model", "llama"),
        "memory.embedder": directory / "embedder",
        "team.instructions.assistant": "Answer.",
        "team.instructions.user_proxy": "Check.",
        "tasks.match": "contains",
        "sampling.max_new_tokens": 4,
        "run.validation": 1,
        "run.test_limit": 1,
        "run.controls": "false",
        "run.history": "false",
        "warm_start.steps": 0,
        "lmpo.steps": step_count,
        "lmpo.max_lag": 1,
        "lmpo.validate_every": 1000,
        "lmpo.groups_per_step": groups_per_step,
    }
    save_tiny_embedder(directory / "embedder")

    def count_turns() -> int:
        return json.loads(progress_path.read_text())["lmpo_steps"] * turns_per_step if progress_path.exists() else 0

    arguments = ["run", "--out", directory / "run", "--tasks", write_tasks(directory / "tasks.jsonl", range(500))]
    arguments += [f"--set={key}={value}" for key, value in settings.items()]
    label = f"{label} training, {groups_per_step} groups per step"
    measure_command(label, arguments, environment, count_turns, step_count * turns_per_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout to compare with")
    parser.add_argument("--shards", type=int, nargs="*", default=[2, 8, 32], help="for collect")
    parser.add_argument("--groups-per-step", type=int, nargs="*", default=[4, 32], help="for training")
    options = parser.parse_args()
    checkouts = {"current": CURRENT_CHECKOUT} | ({"baseline": options.baseline} if options.baseline else {})
    cases = [(measure_collect, count) for count in options.shards]
    cases += [(measure_training, count) for count in options.groups_per_step]
    print(f"{'':44} turns/s", *(f"{kind:>9}" for kind in KINDS))
    for measure, count in cases:
        for label, checkout in checkouts.items():
            with make_environment(checkout) as environment, tempfile.TemporaryDirectory() as directory:
                measure(label, environment, Path(directory), count)


if __name__ == "__main__":
    main()
