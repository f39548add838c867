"""`kill -9` on the processes of a real `latenthive run`, which is then resumed."""

import itertools
import random
import time
from contextlib import suppress

import psutil
import pytest
from tiny_runs import (
    assert_training_invariants,
    assert_writes_durable,
    find_processes,
    read_step_count,
    run_json_command,
    start_command,
    wait_for_steps,
    write_config,
)

PROCESS_TITLES = {
    "agent": "ray::AgentActor",
    "shard": "ray::shard_actor",
    "redis": "redis-server",
    "checkpoints": "ray::Checkpoints",
    "engine": "ray::EngineActor",
    "composer": "ray::ComposerActor",
    "embedder": "ray::EmbedderActor",
    "learner": "ray::LearnerActor",
}
MAX_LAG = 2


def kill_random_process(command, kind, rng):
    """Kills a random process of `kind`, waiting for one if the previous one has not restarted yet."""
    deadline = time.monotonic() + 120
    while True:
        assert command.process.poll() is None and time.monotonic() < deadline, (kind, command.errors.read_text())
        if processes := find_processes(command.process, PROCESS_TITLES[kind]):
            with suppress(psutil.NoSuchProcess):
                return rng.choice(processes).kill()
        time.sleep(0.1)


def run_with_kills(directory, config, kill_schedules, rng):
    """Per schedule: starts a driver, checks that training advances after each burst of kills, then kills it."""
    run_directory = directory / "run"
    for bursts in kill_schedules:
        with start_command(directory, "run", config, "--out", run_directory, "--set", "lmpo.steps=1000") as command:
            wait_for_steps(command.process, run_directory, read_step_count(run_directory) + 1, command.errors)
            for burst in bursts:
                for kind in burst:
                    time.sleep(rng.uniform(0, 0.3))
                    kill_random_process(command, kind, rng)
                # Only a step beyond those already being collected proves that every process has recovered.
                extra_steps = MAX_LAG + 2 if burst is bursts[-1] else 1
                wait_for_steps(
                    command.process, run_directory, read_step_count(run_directory) + extra_steps, command.errors
                )
            time.sleep(rng.uniform(0, 0.3))
            command.sample_sockets()
            command.process.kill()
            assert not command.list_leaked_processes() and not command.list_leaked_files()
    step_count = read_step_count(run_directory) + MAX_LAG + 1
    assert (
        run_json_command(directory, "run", "--out", run_directory, "--set", f"lmpo.steps={step_count}")["lmpo_steps"]
        == step_count
    )
    assert_training_invariants(run_directory)
    assert len(assert_writes_durable(run_directory)) == len(kill_schedules) + 1


@pytest.mark.timeout(600)
def test_run_recovers_from_kill_of_each_process_kind(tmp_path, tiny_model, tiny_embedder):
    rng = random.Random(0)
    config = write_config(tmp_path, tiny_model, tiny_embedder, {"run.controls": False, "lmpo.max_lag": MAX_LAG})
    kinds = [kind for kind in PROCESS_TITLES if kind != "embedder"]
    run_with_kills(tmp_path, config, [[rng.sample(kinds, len(kinds))]], rng)


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_run_with_pools_recovers_from_300_kills(tmp_path, tiny_model, tiny_embedder):
    rng, cluster = random.Random(1), {"learners": 2, "composers": 2, "embedders": 1}
    config = write_config(
        tmp_path, tiny_model, tiny_embedder, {"run.controls": False, "lmpo.max_lag": MAX_LAG, "cluster": cluster}
    )
    # Processes that load a model take many seconds to restart, so they are killed less often.
    kill_counts = {"agent": 130, "shard": 90, "redis": 40, "checkpoints": 20}
    kill_counts |= {"engine": 5, "composer": 5, "embedder": 5, "learner": 5}
    bursts = list(
        itertools.batched(rng.sample(list(kill_counts), 300, counts=list(kill_counts.values())), 5, strict=True)
    )
    run_with_kills(tmp_path, config, [bursts[:30], bursts[30:]], rng)
