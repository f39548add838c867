"""The whole job of `latenthive run`: train, score against the controls, and save the results."""

import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any, cast

from ..actors.tasks.base import Task
from ..actors.tasks.loading import BUILTIN_TEST_SOURCES, load_tasks
from ..actors.tasks.selection import count_distinct_tasks, split_tasks
from ..memory_hierarchy.io.durable import write_durably
from ..protocols.episode_records import Episode
from ..protocols.errors import InputError
from ..protocols.task_identity import compute_wording_key
from .async_hive import AsyncHive
from .config import Config
from .evaluation import Score
from .storage.result_records import CacheRecord, ResultsRecord, ScoreRecord
from .storage.rollout_files import describe_episode

MAX_SAVED_EPISODES = 24
NEIGHBOUR_ROW_NAME = "nearest neighbour's answer"


def load_task_splits(config: Config) -> tuple[list[Task], list[Task]]:
    """The training tasks and the test tasks."""
    sources, test_source = config.run.tasks, config.run.test
    tasks = [task for source in sources for task in load_tasks(source, config.tasks)]
    if test_source or (len(sources) == 1 and sources[0] in BUILTIN_TEST_SOURCES):
        return tasks, load_tasks(test_source or BUILTIN_TEST_SOURCES[sources[0]], config.tasks)
    distinct_count = count_distinct_tasks(tasks)
    if distinct_count < 2:
        raise InputError(
            f"Holding out a test set needs at least 2 distinct tasks, got {distinct_count}. Add tasks, or pass --test."
        )
    return split_tasks(tasks, max(1, distinct_count // 10), "test")


async def check_default_tasks(hive: AsyncHive, tasks: Sequence[Task]) -> None:
    """Raises InputError if the bank has entries and none of them is for the built-in `tasks`."""
    bank, namespace = hive.deployment.bank, hive.config.memory.namespace
    wording_keys = [compute_wording_key(task.question) for task in tasks]
    if (await bank.get_stats(namespace)).entry_count and not await bank.find_task_aliases(namespace, wording_keys):
        raise InputError(
            f"The bank of {hive.run_directory.path} holds your own entries, and no tasks were given. "
            "Name them with --tasks, "
            "or pass --tasks builtin:tickets-train to add the built-in task to it."
        )


async def run_job(hive: AsyncHive, tasks: Sequence[Task], test_tasks: Sequence[Task]) -> dict[str, Any]:
    config, start_time = hive.config, time.perf_counter()
    progress = await hive.train(tasks)

    saved_episodes: list[Episode] = []

    def save_episode(episode: Episode) -> None:
        if len(saved_episodes) < MAX_SAVED_EPISODES:
            saved_episodes.append(episode)

    design = hive.choose_design()
    primary_row_name, limit = _format_row_name(design, config.memory.retrieval), config.run.test_limit
    table: dict[str, ScoreRecord] = {}
    # The controls are those of the trained design, even if another design replaces it.
    trained_design = design if progress.current is None else config.memory.design
    for name, overrides in _build_row_overrides(config, trained_design, design).items():
        on_episode = save_episode if name == primary_row_name else None
        score = await hive.evaluate(
            test_tasks, limit, overrides, label=name[0].upper() + name[1:], on_episode=on_episode
        )
        table[name] = _build_score_record(score)
    if config.run.controls:
        table[NEIGHBOUR_ROW_NAME] = _build_score_record(await hive.evaluate_neighbours(test_tasks, limit))

    episode_lines = [
        json.dumps(dataclasses.asdict(await describe_episode(episode, hive.deployment.composers, hive.roles))) + "\n"
        for episode in saved_episodes
    ]
    write_durably(hive.run_directory.episodes, "".join(episode_lines).encode())
    bank_stats = await hive.deployment.bank.get_stats(config.memory.namespace)
    results = ResultsRecord(
        format=1,
        accuracy=table[primary_row_name].accuracy,
        tasks=table[primary_row_name].tasks,
        trajectories=bank_stats.trajectory_count,
        evicted=bank_stats.evicted_count,
        warm_start_steps=progress.warm_steps,
        lmpo_steps=progress.lmpo_steps,
        best_step=progress.best.step if progress.best else None,
        memory=primary_row_name,
        table=table,
        caches=[CacheRecord(**dataclasses.asdict(stats)) for stats in await hive.population.get_cache_stats()],
        seconds=time.perf_counter() - start_time,
        folder=str(hive.run_directory.path),
    )
    results_json = dataclasses.asdict(results)
    write_durably(hive.run_directory.results, json.dumps(results_json, indent=2).encode())
    return results_json


def _build_score_record(score: Score) -> ScoreRecord:
    return ScoreRecord(**cast(dict[str, Any], score.to_json()))


def _build_row_overrides(config: Config, trained_design: str, served_design: str) -> dict[str, dict[str, Any]]:
    controls = [("none", "nearest"), ("text", "nearest"), (trained_design, "nearest"), (trained_design, "shuffled")]
    rows = [*(controls if config.run.controls else ()), (served_design, config.memory.retrieval)]
    return {
        _format_row_name(*row): {"memory.design": row[0], "memory.retrieval": row[1], "memory.fall_back": False}
        for row in rows
    }


def _format_row_name(design: str, retrieval: str) -> str:
    return "no memory" if design == "none" else f"{design} memory" + ", shuffled" * (retrieval == "shuffled")
