"""One tiny run through the CLI: interrupted, stopped by a full disk, resumed, evaluated and sampled."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import is_loopback
from tiny_runs import (
    assert_training_invariants,
    assert_writes_durable,
    find_processes,
    read_stage_metrics,
    read_step_count,
    run_json_command,
    start_command,
    wait_for_steps,
    write_config,
)

pytestmark = pytest.mark.timeout(900)
LONG_RUN_FLAGS = ("--set", "lmpo.steps=1000")


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def disk(base_directory):
    """A small tmpfs if the tests may mount one, otherwise a plain directory."""
    directory = base_directory / "disk"
    directory.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", directory]
    is_mounted = shutil.which("mount") and subprocess.run(mount_command, capture_output=True).returncode == 0
    yield directory
    if is_mounted:
        subprocess.run(["umount", "--lazy", directory], check=True)


def list_loaded_libraries(process):
    return {Path(mapping.path).name for mapping in process.memory_maps()}


def wait_for_exit(command):
    """Waits for `command`, and returns its exit code, its stderr, and its leaked processes and files."""
    command.monitor_until_exit()
    leaks = [*command.list_leaked_processes(), *command.list_leaked_files()]
    return SimpleNamespace(exit_code=command.process.returncode, errors=command.errors.read_text(), leaks=leaks)


@pytest.fixture(scope="module")
def interrupted_run(base_directory, disk, tiny_model, tiny_embedder):
    """A new run, monitored from its start, and stopped by Ctrl-C during LMPO."""
    config, run_directory = write_config(base_directory, tiny_model, tiny_embedder), disk / "run"
    # A shell's background jobs ignore Ctrl-C, and their children inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_command(base_directory, "run", config, "--out", run_directory, *LONG_RUN_FLAGS) as command:
        signal.signal(signal.SIGINT, previous_handler)
        command.monitor_until_exit(until=lambda: read_step_count(run_directory) >= 2)
        assert command.process.poll() is None, command.errors.read_text()
        kinds = ("AgentActor", "shard_actor", "EngineActor")
        libraries_by_kind = {
            kind: list(map(list_loaded_libraries, find_processes(command.process, f"ray::{kind}"))) for kind in kinds
        }
        libraries_by_kind["driver"] = [list_loaded_libraries(command.process)]
        command.sample_sockets()
        os.killpg(command.process.pid, signal.SIGINT)
        return SimpleNamespace(
            run=run_directory, command=command, libraries=libraries_by_kind, exit_result=wait_for_exit(command)
        )


@pytest.fixture(scope="module")
def disk_full_result(base_directory, disk, interrupted_run):
    """The run resumed, until its disk fills up."""
    if not disk.is_mount():
        return None
    run_directory, filler = interrupted_run.run, disk / "filler"
    with start_command(base_directory, "run", "--out", run_directory) as command:
        wait_for_steps(command.process, run_directory, read_step_count(run_directory) + 1, command.errors)
        with filler.open("wb", buffering=0) as file:

            def fill_disk():  # The run deletes old checkpoints, so the disk must be refilled.
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))

            command.monitor_until_exit(until=fill_disk)
        exit_result = wait_for_exit(command)
    filler.unlink()
    return exit_result


@pytest.fixture(scope="module")
def finished_run(base_directory, interrupted_run, disk_full_result):
    run_directory = interrupted_run.run
    earlier_rows = read_stage_metrics(run_directory, "lmpo")[: read_step_count(run_directory)]
    results = run_json_command(
        base_directory, "run", "--out", run_directory, "--set", f"lmpo.steps={len(earlier_rows) + 3}"
    )
    return SimpleNamespace(run=run_directory, results=results, earlier_rows=earlier_rows)


def dump_bank(run_directory):
    dumps = []
    for log in sorted(run_directory.glob("bank/shard-*/log.sqlite")):
        with contextlib.closing(sqlite3.connect(log)) as database:
            dumps.append(list(database.iterdump()))
    assert dumps
    return dumps


def test_run_uses_only_loopback_sockets(interrupted_run):
    command = interrupted_run.command
    assert command.listeners and not command.list_exposed_listeners()
    assert command.peers and all(map(is_loopback, command.peers))


def test_only_model_actors_load_torch_and_only_shards_load_faiss(interrupted_run):
    def find_kinds_with_library(word):
        return {
            kind
            for kind, processes in interrupted_run.libraries.items()
            for names in processes
            if word in " ".join(names)
        }

    assert all(interrupted_run.libraries.values())
    assert find_kinds_with_library("libtorch") == {"EngineActor"}
    assert find_kinds_with_library("faiss") == {"shard_actor"}


def test_ctrl_c_leaves_no_process_and_no_traceback(interrupted_run):
    exit_result = interrupted_run.exit_result
    assert (exit_result.exit_code, exit_result.leaks) == (130, [])
    assert "Traceback" not in exit_result.errors and "core_worker" not in exit_result.errors


def test_full_disk_stops_run_cleanly(disk_full_result):
    if disk_full_result is None:
        pytest.skip("mounting a small disk needs root on Linux")
    assert (disk_full_result.exit_code, disk_full_result.leaks) == (3, []), disk_full_result.errors
    assert "Traceback" not in disk_full_result.errors
    assert any(word in disk_full_result.errors.splitlines()[-1] for word in ("No space left", "disk is full"))


def test_run_resumes_from_last_committed_step(finished_run):
    run_directory, results = finished_run.run, finished_run.results
    assert results == json.loads((run_directory / "results.json").read_text())
    assert results["lmpo_steps"] == len(finished_run.earlier_rows) + 3 and results["trajectories"] > 16
    assert 0 <= results["accuracy"] <= 1 and len(results["table"]) == 5
    assert read_stage_metrics(run_directory, "lmpo")[: len(finished_run.earlier_rows)] == finished_run.earlier_rows
    assert_training_invariants(run_directory)
    assert_writes_durable(run_directory)


@pytest.mark.parametrize("flags", [(), ("--online",)], ids=["offline", "online"])
def test_eval_matches_run_score_and_does_not_modify_bank(base_directory, finished_run, flags):
    run_directory = finished_run.run
    state_before = dump_bank(run_directory), sorted(run_directory.iterdir())
    score = run_json_command(base_directory, "eval", run_directory, "--test", base_directory / "test.jsonl", *flags)
    expected_score = finished_run.results["table"]["latent memory"]
    assert score["tasks"] == 6
    assert (score["accuracy"], score["prompt_tokens"]) == (expected_score["accuracy"], expected_score["prompt_tokens"])
    assert (dump_bank(run_directory), sorted(run_directory.iterdir())) == state_before


def test_collect_writes_one_group_for_each_task(base_directory, finished_run):
    path = base_directory / "rollouts.jsonl"
    summary = run_json_command(
        base_directory,
        "collect",
        finished_run.run,
        "--tasks",
        base_directory / "test.jsonl",
        "--limit",
        3,
        "--rollouts",
        path,
    )
    rollouts = [json.loads(line) for line in path.read_text().splitlines()]
    assert summary["rollouts"] == len(rollouts) == 3 * 4 and summary["seconds"] > 0
    assert len({rollout["task_id"] for rollout in rollouts}) == 3
    for rollout in rollouts:
        assert rollout["reward"] in (0, 1)
        assert [turn["role"] for turn in rollout["turns"]] == ["assistant", "user_proxy"]
        for turn in rollout["turns"]:
            assert turn["prompt_ids"] and turn["composer_ids"]
            assert 0 < len(turn["reply_ids"]) == len(turn["logprobs"]) <= 4 and max(turn["logprobs"]) < 0


def test_bank_stats_and_check_read_run_directory(base_directory, finished_run):
    assert (
        run_json_command(base_directory, "bank", "stats", finished_run.run)["trajectories"]
        == finished_run.results["trajectories"]
    )
    assert run_json_command(base_directory, "check", finished_run.run / "history.jsonl", "--level", "strong")["ok"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        (("--tasks", "{here}/absent.csv"), 2, "absent.csv"),
        (("--tasks", "{here}/colours.csv"), 2, "tasks.question_column"),
        (("--set", "lmpo.stesp=3"), 2, "Did you mean lmpo.steps?"),
        (("--set", "cluster.redis_url=unix://{here}/absent.sock"), 3, "Redis at unix://"),
        (("--set", "model.name={here}/absent-model"), 2, "absent-model"),
    ],
    ids=["file", "column", "key", "redis", "model"],
)
def test_invalid_arguments_give_one_line_error_and_create_no_run(
    tmp_path, tiny_model, tiny_embedder, arguments, exit_code, expected_text
):
    (tmp_path / "colours.csv").write_text("hue,shade\nred,dark\n")
    config, run_directory = write_config(tmp_path, tiny_model, tiny_embedder), tmp_path / "run"
    with start_command(
        tmp_path, "run", config, "--out", run_directory, *(text.format(here=tmp_path) for text in arguments)
    ) as command:
        exit_result = wait_for_exit(command)
    assert (exit_result.exit_code, exit_result.leaks) == (exit_code, []), exit_result.errors
    [message] = exit_result.errors.strip().splitlines()
    assert message.startswith("error: ") and expected_text in message and len(message) < 600
    assert not command.output.read_text() and not list(run_directory.glob("*"))
