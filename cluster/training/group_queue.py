"""The queue of groups that wait for training, and the pacing rule.

Groups train in the order in which they began, `groups_per_step` at a time, and the queue holds at most `max_lag + 1`
steps of them. So no group trains more than `max_lag` steps after its composer, and a slow one is awaited, not dropped.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...actors.group_outbox import GroupReference
from ...actors.lmpo.settings import LmpoSettings
from ...protocols.errors import HiveError
from ...protocols.rollouts import Group

QueuedGroup = Group | GroupReference | None
"""None stands for an ungradable task, which fills its slot and is not trained on."""


@dataclass(eq=False)
class QueueSlot:
    step: int
    """How many steps had trained the group's composer."""
    task_id: str
    result: asyncio.Future[QueuedGroup]


class GroupQueue[Slot: QueueSlot](ABC):
    """A subclass is a source of groups for `run_training_loop`."""

    stage: str
    """Labels the rows in metrics.jsonl."""

    def __init__(self, settings: LmpoSettings, step: int, schedule_offset: int) -> None:
        self.slots: list[Slot] = []
        self.step = step
        """The count of committed steps."""
        self.schedule_offset = schedule_offset
        """Added to `step`, it gives the position in the learning rate's schedule."""
        self.groups_per_step = settings.groups_per_step
        self.capacity = (settings.max_lag + 1) * settings.groups_per_step
        self._changed = asyncio.Event()

    async def wait_for_groups(self, indices: range) -> dict[int, QueuedGroup]:
        """The groups at a prefix of `indices`. It waits for the earlier slots too, since one may yet be withdrawn."""
        await self.wait_until(lambda: self._count_ready_slots() > indices[0])
        ready_count = self._count_ready_slots()
        return {index: self.slots[index].result.result() for index in indices if index < ready_count}

    async def wait_for_step(self) -> list[Slot]:
        """The slots of the next step. Raises the first error of any of them."""
        indices = range(self.groups_per_step)
        while indices:
            indices = indices[len(await self.wait_for_groups(indices)) :]
        return self.slots[: self.groups_per_step]

    def _count_ready_slots(self) -> int:
        return next((index for index, slot in enumerate(self.slots) if not slot.result.done()), len(self.slots))

    async def wait_until(self, predicate: Callable[[], bool]) -> None:
        while not predicate():
            await self._changed.wait()

    def notify_waiters(self, *_: object) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def release_step(self) -> None:
        del self.slots[: self.groups_per_step]
        self.notify_waiters()

    def has_next_step(self) -> bool:
        return True

    def reissue_group(self, index: int) -> None:
        """Called when the actor that a GroupReference names has lost the group."""
        raise NotImplementedError

    async def handle_error(self, error: HiveError) -> None:
        """Returning from it continues the loop."""
        raise error

    async def collect_metrics(self, slots: Sequence[Slot], elapsed_seconds: float) -> dict[str, Any]:
        """Further fields for the step's row."""
        return {}

    @abstractmethod
    def get_progress_changes(self, slots: Sequence[Slot]) -> dict[str, Any]:
        """The fields of Progress that commit the next step."""

    @abstractmethod
    async def finish_step(self, slots: Sequence[Slot], row: dict[str, Any]) -> None:
        """Called after a step is committed and published, and its slots are released."""
