"""A training run on three machines, each with a Ray node, a Redis Cluster node and a separate disk."""

import json
import os
from pathlib import Path

import pytest
from testbed import MACHINES, start_testbed
from tiny_runs import (
    COMMAND,
    assert_training_invariants,
    assert_writes_durable,
    read_stage_metrics,
    read_step_count,
    run_json_command,
    wait_for_steps,
    write_config,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
STEPS = 60
TESTS_DIRECTORY = Path(__file__).parents[1]
RECOVERY_STEPS = 4


def test_training_survives_a_killed_node_and_a_healed_partition(tmp_path, tiny_model, tiny_embedder):
    with start_testbed() as test_cluster:
        cluster = {"ray_address": test_cluster.ray_address, "redis_url": test_cluster.redis_url, "agents": 6}
        settings = {"cluster": cluster, "bank.shards": 3, "run.controls": False, "lmpo.steps": STEPS}
        marker_path = test_cluster.data_directory / "graded"
        settings["tasks"] = {"kind": "marking_tasks:load_marking_tasks", "instructions": str(marker_path)}
        config = write_config(tmp_path, tiny_model, tiny_embedder, settings)
        search_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
        disks = [test_cluster.get_disk_path(machine) / "run" for machine in MACHINES]
        run_directory, log_path = disks[0], tmp_path / "errors"
        with log_path.open("w") as log:
            driver = test_cluster.start_command(
                0,
                [*COMMAND, "run", config, "--out", test_cluster.data_directory / "run"],
                {"PYTHONPATH": search_path},
                stdout=log,
                stderr=log,
            )

        wait_for_steps(driver, run_directory, 2, log_path)
        assert all((test_cluster.get_disk_path(machine) / "graded").exists() for machine in MACHINES)
        test_cluster.restart_machine(2)
        wait_for_steps(driver, run_directory, read_step_count(run_directory) + RECOVERY_STEPS, log_path)

        def run_bank_command(*arguments):
            return json.loads(test_cluster.run_command(0, [*COMMAND, "bank", *arguments, "--json"]))

        data_directory = test_cluster.data_directory
        count_before = run_bank_command("stats", data_directory / "run")["entries"]
        run_bank_command("backup", data_directory / "run", data_directory / "backup")
        assert driver.poll() is None, "STEPS is too low for the backup to overlap the run"

        test_cluster.partition_machine(1)
        test_cluster.wait_for_node_removal(1)
        assert read_step_count(run_directory) + RECOVERY_STEPS <= STEPS, (
            "STEPS is too low for the partition to affect the run"
        )
        test_cluster.heal_partition(1)
        assert driver.wait(600) == 0, log_path.read_text()

        assert [len(list(disk.glob("bank/shard-*"))) for disk in disks] == [1, 1, 1]
        assert_training_invariants(run_directory)
        trained_task_ids = [row["task_ids"] for row in read_stage_metrics(run_directory, "lmpo")]
        assert_writes_durable(run_directory, disks)
        assert json.loads(
            test_cluster.run_command(
                0, [*COMMAND, "check", run_directory / "history.jsonl", "--level", "strong", "--json"]
            )
        )["ok"]
        count_after = run_bank_command("stats", data_directory / "run")["entries"]
        restored_directory = tmp_path / "restored"
        run_json_command(tmp_path, "bank", "restore", restored_directory, test_cluster.get_disk_path(0) / "backup")
        assert (
            0
            < count_before
            <= run_json_command(tmp_path, "bank", "stats", restored_directory)["entries"]
            <= count_after
        )
        written_paths = [log_path, *(path for disk in disks for path in disk.rglob("*") if path.is_file())]
        for secret in (test_cluster.redis_password[-16:], test_cluster.environment["RAY_AUTH_TOKEN"]):
            assert not [path for path in written_paths if secret.encode() in path.read_bytes()]

    unbroken_directory = tmp_path / "unbroken"
    config = write_config(tmp_path, tiny_model, tiny_embedder, {"run.controls": False, "lmpo.steps": STEPS})
    run_json_command(tmp_path, "run", config, "--out", unbroken_directory)
    assert trained_task_ids == [row["task_ids"] for row in read_stage_metrics(unbroken_directory, "lmpo")]
