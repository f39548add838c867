"""A generated task that needs both memory and the question's own values: filing a ticket at an invented help desk.

Only memory tells which desk takes a request, and whether that desk needs the room or the extension. Only the question
has their numbers. The test split's wordings never occur in the training split.
"""

import random

from .builtin import TOPICS, DeskQuestion, builtin_tasks

TEST_TASK_COUNT = 120
"""The default run scores them four times through the model, which takes a third of its time."""
_FIELDS = ("room", "extension")


def generate_tickets(split: str) -> list[DeskQuestion]:
    tasks = []
    for task in builtin_tasks(split):
        rng = random.Random(task.question)
        numbers = dict(zip(rng.sample(_FIELDS, len(_FIELDS)), rng.sample(range(10, 100), len(_FIELDS)), strict=True))
        details = ", ".join(f"{name} {number}" for name, number in numbers.items())
        field = _FIELDS[TOPICS.index(task.topic) % len(_FIELDS)]
        answer = f"{task.gold}, {field} {numbers[field]}"
        tasks.append(DeskQuestion(f"{task.question} ({details})", answer, topic=task.topic, revision=task.revision))
    return tasks[:TEST_TASK_COUNT] if split == "test" else tasks
