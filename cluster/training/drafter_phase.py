"""The first phase of the drafting composer's warm start, which needs no pass through the frozen model."""

import dataclasses
import itertools
import math
import random
import statistics
from collections.abc import Sequence

from ...actors.tasks.base import Task
from ...actors.tasks.selection import sample_tasks
from ...memory_hierarchy.composer.drafting.words import split_text
from ...protocols.rollouts import Example
from ..run_context import RunContext
from ..storage.metrics_log import Status, append_metrics
from .epochs import iterate_epochs
from .examples import TaskExamples, collect_gold_examples
from .learners import Learners

MAX_TASKS = 20_000
"""A larger training set is sampled. All of it stays in the bank."""
BATCH_SIZE = 32
_LABEL = "Training the drafter"
_STEPS_PER_COMMIT = 25
_STEPS_PER_ROOT_OF_TASKS, _STEPS_PER_ROOT_OF_REPLY_WORDS = 12, 4.5
_STEPS_PER_WARM_START_STEP = 30
_WORDS_PER_WARM_START_STEP = 30_000
"""Bounds the task and reply words that the phase trains on, since a step's time grows with them."""


async def run_drafter_phase(
    context: RunContext, learners: Learners, tasks: Sequence[Task], episode_examples: TaskExamples
) -> None:
    config, completed_steps = context.config, context.versions.progress.drafter_steps
    if config.memory.fill == "gold":
        used_ids = {task.id for task, _ in episode_examples}
        gold_tasks = [task for task in tasks if task.gold is not None and task.id not in used_ids]
        gold_examples = await collect_gold_examples(context, sample_tasks(gold_tasks, MAX_TASKS, config.seed))
        episode_examples = [*episode_examples, *gold_examples]
    example_lists = [examples for _, examples in episode_examples]
    step_count = config.warm_start.drafter_steps
    if step_count is None:
        step_count = choose_step_count([examples[0] for examples in example_lists], config.warm_start.steps)
    stream = map(random.Random(config.seed).choice, iterate_epochs(example_lists, ("drafter", config.seed)))
    batches = itertools.batched(itertools.islice(stream, completed_steps * BATCH_SIZE, None), BATCH_SIZE, strict=True)
    while completed_steps < step_count:
        commit_batches = list(itertools.islice(batches, min(_STEPS_PER_COMMIT, step_count - completed_steps)))
        result = await learners.run_drafter_steps(commit_batches, step_count)
        for step, metrics in enumerate(result.metrics, completed_steps + 1):
            append_metrics(context.run_directory.metrics, "drafter", step, **dataclasses.asdict(metrics))
        completed_steps += len(commit_batches)
        await learners.commit_step(result, drafter_steps=completed_steps)
        loss = statistics.fmean(metrics.loss for metrics in result.metrics)
        context.on_status(Status(_LABEL, completed_steps, step_count, f"loss {loss:.3f}"))


def choose_step_count(examples: Sequence[Example], warm_start_steps: int) -> int:
    """More tasks and longer replies get more steps. A short warm start shortens this phase in proportion."""
    task_word_count = sum(len(split_text(example.request.task).words) for example in examples)
    reply_word_count = sum(len(split_text(example.reply).words) + 1 for example in examples)
    words_per_step = BATCH_SIZE * (task_word_count + reply_word_count) / len(examples)
    return math.ceil(
        min(
            max(
                _STEPS_PER_ROOT_OF_TASKS * len(examples) ** 0.5, _STEPS_PER_ROOT_OF_REPLY_WORDS * reply_word_count**0.5
            ),
            _STEPS_PER_WARM_START_STEP * warm_start_steps,
            _WORDS_PER_WARM_START_STEP * warm_start_steps / words_per_step,
        )
    )
