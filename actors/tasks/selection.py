"""Seeded samples and splits of a list of tasks."""

import random
from collections.abc import Sequence

from ...protocols.codec import compute_digest
from ...protocols.task_identity import get_wording_key
from .base import Task


def sample_tasks(tasks: Sequence[Task], limit: int | None, seed: int) -> list[Task]:
    """At most `limit` tasks, shuffled by `seed`, so that a file sorted by answer does not determine the order."""
    return random.Random(seed).sample(tasks, len(tasks))[:limit]


def split_tasks(tasks: Sequence[Task], holdout_count: int, salt: object) -> tuple[list[Task], list[Task]]:
    """Returns (remaining tasks, `holdout_count` distinct tasks), whatever the file order. Duplicates share a split."""
    keys = list(map(_get_identity, tasks))
    tasks_by_key = dict(sorted(zip(keys, tasks, strict=True), key=lambda pair: pair[1].id))
    holdout_keys = sorted(tasks_by_key, key=lambda key: compute_digest(repr(salt), tasks_by_key[key].id))[
        :holdout_count
    ]
    holdout_key_set = set(holdout_keys)
    remaining_tasks = [task for task, key in zip(tasks, keys, strict=True) if key not in holdout_key_set]
    return remaining_tasks, [tasks_by_key[key] for key in holdout_keys]


def count_distinct_tasks(tasks: Sequence[Task]) -> int:
    return len(set(map(_get_identity, tasks)))


def _get_identity(task: Task) -> str:
    return get_wording_key(task.question, task.id) or task.id


def fingerprint_tasks(tasks: Sequence[Task]) -> str:
    return compute_digest(*(task.id for task in tasks))


def fingerprint_answers(tasks: Sequence[Task]) -> str:
    """Differs if any task or gold answer does."""
    return compute_digest(*(part for task in tasks for part in (task.id, task.gold)))
