"""The one rule for tasks that cannot be graded: they are skipped and counted, and never scored."""

from collections.abc import Awaitable

from ..actors.tasks.base import OversizedTaskError, Task, UngradableError
from ..protocols.errors import InputError


class TaskSkipper:
    def __init__(self, task_count: int | None = None) -> None:
        """With `task_count`, it is an error for that many tasks to exceed a token limit."""
        self.oversized_ids: list[str] = []
        self._task_count = task_count

    async def run[T](self, task: Task, job: Awaitable[T]) -> T | None:
        try:
            return await job
        except UngradableError as error:
            if self._task_count and isinstance(error, OversizedTaskError):
                self.oversized_ids.append(task.id)
                if len(self.oversized_ids) == self._task_count:
                    raise InputError(f"Every task exceeds a token limit. {error}") from None
            return None
