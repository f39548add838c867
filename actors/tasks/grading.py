"""Grades precomputed answers with the same environments that agents use."""

import asyncio
from collections.abc import Callable, Sequence

from ...memory_hierarchy.io.tables import read_table
from ...protocols.errors import InputError
from .base import Outcome, Task, UngradableError
from .guarded import GuardedEnvironment

_MAX_CONCURRENCY = 256


def read_answers(source: str) -> list[str]:
    table = read_table(source, lambda names: "answer" in names)
    answers = []
    for index, row in enumerate(table.rows):
        answer = row.get("answer", ())
        if isinstance(answer, bool):
            answer = "yes" if answer else "no"
        if not isinstance(answer, str | int | float | None):
            raise InputError(f'{table.format_location(index)}: expected {{"answer": "some text"}}.')
        answers.append("" if answer is None else str(answer))
    return answers


async def grade_answer(task: Task, answer: str) -> Outcome:
    """Runs a whole episode. If the task's `max_steps` exceeds 1, each line of the answer is one action."""
    actions = [line for line in answer.splitlines() if line.strip()] if getattr(task, "max_steps", 1) > 1 else []
    environment, outcome = GuardedEnvironment(task), Outcome()
    for action in actions or [answer]:
        outcome = await environment.step(action)
        if outcome.done:
            break
    return outcome


async def grade_answers(
    tasks: Sequence[Task], answers: Sequence[str], on_progress: Callable[[], None] = lambda: None
) -> list[Outcome | UngradableError]:
    if len(answers) != len(tasks):
        raise InputError(f"There are {len(answers):,} answers for {len(tasks):,} tasks. Give one per task, in order.")
    results: dict[int, Outcome | UngradableError] = {}
    pending_indices = iter(range(len(tasks)))

    async def run_worker() -> None:
        for index in pending_indices:
            try:
                results[index] = await grade_answer(tasks[index], answers[index])
            except UngradableError as error:
                results[index] = error
            on_progress()

    workers = [asyncio.create_task(run_worker()) for _ in range(_MAX_CONCURRENCY)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(tasks))]
