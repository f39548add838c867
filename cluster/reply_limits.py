"""Chooses the reply token limit for a list of tasks, when `sampling.max_new_tokens` is unset."""

import heapq
from collections.abc import Sequence

from ..actors.engine_actor import EngineActor
from ..actors.tasks.base import Task
from ..actors.tasks.code import CodeTask

MIN_TOKENS = 32
MIN_ACTION_TOKENS = 64
"""For a step of a multi-turn task."""
MIN_OPEN_ENDED_TOKENS = 512
"""For code, and for a task without a gold answer."""
MAX_TOKENS = 2048
"""Above this, the model's context length is the only limit."""
_MAX_TOKENIZED_ANSWERS = 64


async def choose_max_new_tokens(tasks: Sequence[Task], engine: EngineActor) -> int | None:
    """Twice the longest gold answer, or the minimum for the kind of task if that is more."""
    answers = heapq.nlargest(_MAX_TOKENIZED_ANSWERS, {task.gold or "" for task in tasks}, key=_get_sort_key)
    limit = max(2 * await engine.count_reply_tokens(answers), *map(_get_min_tokens, tasks))
    return limit if limit <= MAX_TOKENS else None


def _get_sort_key(answer: str) -> tuple[int, str]:
    return len(answer.encode(errors="replace")), answer


def _get_min_tokens(task: Task) -> int:
    if getattr(task, "max_steps", 1) > 1:
        return MIN_ACTION_TOKENS
    return MIN_OPEN_ENDED_TOKENS if task.gold is None or isinstance(task, CodeTask) else MIN_TOKENS
