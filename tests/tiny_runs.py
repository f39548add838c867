"""Helpers for end-to-end runs on tiny models: their config, the CLI subprocess, and run directory invariants."""

import json
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import safetensors.numpy
from processes import MonitoredProcess

from latenthive.actors.tasks.selection import split_tasks
from latenthive.cluster.config import load_config
from latenthive.cluster.job import load_task_splits
from latenthive.cluster.storage.metrics_log import read_metrics
from latenthive.cluster.training.progress import read_progress
from latenthive.memory_hierarchy.io.history_files import read_history
from latenthive.protocols import codec
from latenthive.protocols.checker import check, pair_events

COMMAND = [sys.executable, "-c", "from latenthive.cluster.cli import main; main()"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def write_tasks(path, numbers):
    """Each task accepts half of the letters, so a random model's rewards vary and give a training signal."""
    rows = ({"question": f"thing {n}", "answers": list((LETTERS * 2)[n % 26 :][:13])} for n in numbers)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_config(directory, model, embedder, overrides=()):
    tiny_settings = {
        "run.tasks": [str(write_tasks(directory / "train.jsonl", range(16)))],
        "run.test": str(write_tasks(directory / "test.jsonl", range(100, 106))),
        "run.validation": 4,
        "run.history": True,
        "tasks.match": "contains",
        "model.name": str(model),
        "model.device": "cpu",
        "team.instructions": {"assistant": "Answer.", "user_proxy": "Check."},
        "memory.embedder": str(embedder),
        "memory.k": 2,
        "sampling.max_new_tokens": 4,
        "warm_start.steps": 3,
        "warm_start.drafter_steps": 2,
        "lmpo.steps": 4,
        "lmpo.group_size": 4,
        "lmpo.groups_per_step": 2,
        "lmpo.validate_every": 3,
        "bank.lease_seconds": 0.5,
    }
    path = directory / "tiny.toml"
    path.write_text(load_config(overrides=tiny_settings).override(overrides).to_toml())
    return path


@contextmanager
def start_command(log_directory, *arguments):
    """`latenthive ARGUMENTS`, with its output in the files `.output` and `.errors`."""
    name = f"{arguments[0]}-{time.time_ns()}"
    output, errors = log_directory / f"{name}.out", log_directory / f"{name}.err"
    environment = {"HF_HUB_OFFLINE": "1"}
    with (
        output.open("w") as out,
        errors.open("w") as err,
        MonitoredProcess([*COMMAND, *map(str, arguments)], environment, stdout=out, stderr=err) as command,
    ):
        command.output, command.errors = output, errors
        yield command


def run_json_command(log_directory, *arguments):
    """Runs a command that must succeed and leak no process or file, and returns its JSON output."""
    with start_command(log_directory, *arguments, "--json") as command:
        command.monitor_until_exit()
        assert command.process.returncode == 0, command.errors.read_text()
        assert not command.list_leaked_processes() and not command.list_leaked_files()
    return json.loads(command.output.read_text())


def read_step_count(run_directory):
    return read_progress(run_directory / "progress.json").lmpo_steps


def wait_for_steps(process, run_directory, step_count, stderr_path, timeout=240):
    deadline = time.monotonic() + timeout
    while read_step_count(run_directory) < step_count:
        assert process.poll() is None, f"the run ended before step {step_count}:\n{stderr_path.read_text()}"
        assert time.monotonic() < deadline, f"the run hangs before step {step_count}:\n{stderr_path.read_text()}"
        time.sleep(0.05)


def find_processes(root, title):
    """The live descendants of `root` whose program name starts with `title`, such as `ray::AgentActor`."""
    processes = []
    for process in root.children(recursive=True):
        with suppress(psutil.Error, IndexError):
            if Path(process.cmdline()[0].split()[0]).name.startswith(title):
                processes.append(process)
    return sorted(processes, key=lambda process: process.pid)


def read_stage_metrics(run_directory, stage):
    return sorted(
        (row for row in read_metrics(run_directory / "metrics.jsonl") if row["stage"] == stage), key=lambda r: r["step"]
    )


def assert_training_invariants(run_directory):
    """Each task is trained once per epoch, each update is applied once, and sampler lag is at most `lmpo.max_lag`."""
    config, progress = load_config(run_directory / "config.toml"), read_progress(run_directory / "progress.json")
    rows = read_stage_metrics(run_directory, "lmpo")
    assert [row["step"] for row in rows] == list(range(1, config.lmpo.steps + 1))
    assert progress.lmpo_steps == config.lmpo.steps and progress.latest == rows[-1]["composer"]

    expected_task_ids = {
        task.id for task in split_tasks(load_task_splits(config)[0], config.run.validation, "validation")[0]
    }
    trained_task_ids = [id for row in rows for id in row["task_ids"]]
    assert len(trained_task_ids) == config.lmpo.steps * config.lmpo.groups_per_step
    for start in range(0, len(trained_task_ids), len(expected_task_ids)):
        epoch = trained_task_ids[start : start + len(expected_task_ids)]
        assert len(set(epoch)) == len(epoch) and set(epoch) <= expected_task_ids

    composers = [rows[0]["sampler"], *(row["composer"] for row in rows)]
    for step, row in enumerate(rows):
        assert row["sampler"] in composers[max(0, step - config.lmpo.max_lag) : step + 1]
    assert len(set(composers)) > len(rows) / 2, "the weights hardly changed"

    state = safetensors.numpy.load_file(run_directory / "checkpoints" / progress.checkpoint)
    updates = {(name.partition(":")[0], int(count)) for name, count in state.items() if name.endswith("/step")}
    assert updates == {
        ("drafter", config.warm_start.drafter_steps),
        ("warm_start", config.warm_start.steps),
        ("lmpo", sum(row["gradient_norm"] > 0 for row in rows)),
    }


def assert_writes_durable(run_directory, disks=()):
    """Every history passes, and the shards on `disks` hold each acknowledged write once, at its shard and seq."""
    histories = [*(run_directory / "history").glob("earlier-*.jsonl"), run_directory / "history.jsonl"]
    assert not list((run_directory / "history").glob("parts-*"))
    attempted_ids, acknowledged_writes, read_count = set(), set(), 0
    for path in histories:
        events = read_history(path)
        verdict = check(events, "strong")
        assert verdict.ok, (path, verdict.anomalies[:3], verdict.undecided)
        read_count += sum(op.f == "recall" and op.outcome == "ok" for op in pair_events(events))
        entries = {e["op"]: e["value"] for e in events if e["f"] == "remember" and e["type"] == "invoke"}
        attempted_ids.update(entry["id"] for batch in entries.values() for entry in batch)
        for event in (e for e in events if e["f"] == "remember" and e["type"] == "ok"):
            entry_positions = zip(entries[event["op"]], event["value"], strict=True)
            acknowledged_writes.update(
                (entry["id"], position["shard"], position["seq"]) for entry, position in entry_positions
            )

    stored_writes, trajectory_counts = set(), Counter()
    for log in (log for directory in disks or [run_directory] for log in directory.glob("bank/shard-*/log.sqlite")):
        with closing(sqlite3.connect(log)) as database:
            for id, seq, body in database.execute("SELECT id, seq, body FROM entries"):
                stored_writes.add((id, int(log.parent.name.removeprefix("shard-")), seq))
                trajectory_counts[codec.unpack_entry(body).trajectory] += 1
    assert read_count and len(acknowledged_writes) > 16, "the agents neither read nor wrote"
    assert acknowledged_writes <= stored_writes
    assert {id for id, _, _ in stored_writes} <= attempted_ids
    assert set(trajectory_counts.values()) == {1}
    return histories
