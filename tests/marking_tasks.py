"""A task kind whose grader leaves a marker file on the disk of the node that runs it."""

import dataclasses
from pathlib import Path

from latenthive.actors.tasks.loading import load_tasks
from latenthive.actors.tasks.questions import Question


@dataclasses.dataclass(frozen=True)
class MarkingQuestion(Question):
    marker_path: str = ""

    async def step(self, action):
        Path(self.marker_path).touch()
        return await super().step(action)


def load_marking_tasks(source, settings):
    """The marker's path is `tasks.instructions`."""
    tasks = load_tasks(source, settings.model_copy(update={"kind": "auto", "instructions": ""}))
    return [MarkingQuestion(task.question, task.answers, "", task.match, settings.instructions) for task in tasks]
