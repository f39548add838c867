"""Runs a task's environment, which may be the user's own code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ...protocols.errors import HiveError, ServiceError
from .base import Outcome, Task


class GuardedEnvironment:
    """An exception in `start` or `step` becomes a ServiceError that names the task. It is never a reward."""

    def __init__(self, task: Task) -> None:
        self._task = task
        with self._convert_errors():
            self._environment = task.start()

    async def step(self, action: str) -> Outcome:
        with self._convert_errors():
            return await self._environment.step(action)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except HiveError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failure = ServiceError(
                f"The grader of task {self._task.question!r:.80} raised {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno}). Fix it, or raise UngradableError there to skip the task."
            )
            failure.add_note("".join(traceback.format_exception(error)))
            raise failure from error
