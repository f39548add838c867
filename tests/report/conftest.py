import json

import pytest
from history_scripts import HistoryBuilder

from latenthive.cluster.config import Config
from latenthive.cluster.evaluation import Score
from latenthive.cluster.storage.metrics_log import append_metrics
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.training.progress import Candidate, Progress, write_progress
from latenthive.memory_hierarchy.io.history_files import write_history
from latenthive.protocols.latents import ComposerVersion


@pytest.fixture
def markup():
    return '</script><b>bold</b> & &lt; <img src="picture.png"> {{ 1 + 1 }} %{x} 记忆'


@pytest.fixture
def new_run(tmp_path):
    run_directory = RunDirectory(tmp_path / "run")
    run_directory.save_config(Config())
    return run_directory


@pytest.fixture
def finished_run(new_run, markup):
    """Has one stale read, and markup wherever a user's text goes."""
    run_directory = new_run
    for step in (1, 2, 3):
        append_metrics(run_directory.metrics, "warm_start", step, loss=3 / step)
        append_metrics(run_directory.metrics, "validation", step, mean_reward=step % 3 / 4, accuracy=step % 3 / 4)
        drift = {"clipped_share": 0.1, "effective_sample_size": 0.9}
        append_metrics(
            run_directory.metrics, "lmpo", step, mean_reward=step / 4, lag=step - 1, rollouts_per_second=2, **drift
        )
    best = Candidate(version=ComposerVersion(2, "d"), step=2, reward=0.5)
    write_progress(run_directory.progress, Progress(warm_steps=3, lmpo_steps=3, best=best))

    table = {"no memory": Score(tasks=40, correct=2), "latent memory": Score(tasks=40, correct=30, prompt_tokens=4000)}
    counts = {"composer_calls": 2, "embedded": 4, "revalidations": 0, "syncs": 1, "redis_failures": 0, "local_bytes": 8}
    cache = {"searches": {"bank": 2, "local": 5}, "latents": {"composer": 3}, **counts}
    results = {"format": 1, "accuracy": 0.75, "tasks": 40, "trajectories": 9, "evicted": 0, "warm_start_steps": 3}
    results |= {"lmpo_steps": 3, "best_step": 2, "memory": "latent memory"}
    results |= {"table": {name: score.to_json() for name, score in table.items()}, "caches": [cache, cache]}
    run_directory.results.write_text(json.dumps({**results, "seconds": 1.5, "folder": "run"}))

    source = {
        "id": "e",
        "task": markup,
        "reply": markup,
        "score": 0.9,
        "writer": "ada",
        "origin": "agent",
        "age": 300.0,
    }
    turn = {"role": markup, "step": 0, "reply": markup, "tier": "redis", "cache_age": 0.25, "sources": [source]}
    turns = [{**turn, "nearest_tokens": [[" card", "\n", "<b>"]]}]
    episode = {"format": 1, "task": markup, "answer": markup, "success": True, "turns": turns}
    run_directory.episodes.write_text(json.dumps(episode) + "\n")

    script = HistoryBuilder()
    script.add_start()
    script.now = 1.0
    script.add_remember("<b>writer</b>@1", "e", 1)
    for script.now, shards, sources in ((2.0, [1, 0], {"e": 0.9}), (3.0, [0, 0], {}), (60.0, [1, 0], {"e": 0.9})):
        pending = script.add_recall("reader@2", shards, sources, done=False)
        script.now += 0.25
        script.complete_operation(pending)
    write_history(run_directory.history, script.events)
    return run_directory
