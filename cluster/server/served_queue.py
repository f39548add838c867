"""The training queue of the groups that clients submit. Rewarded episodes are on disk until their step commits."""

import asyncio
import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...memory_hierarchy.io.failures import get_remedy
from ...protocols.errors import HiveError, InputError, ServiceError
from ...protocols.rollouts import Group
from ...protocols.task_identity import compute_wording_key
from ..run_context import RunContext
from ..storage.served_groups import ServedGroups, StoredSample
from ..training.group_queue import GroupQueue, QueueSlot
from .errors import ApiError, log
from .keys import ApiKey


@dataclass(eq=False)
class ServedSlot(QueueSlot):
    name: str = field(default_factory=lambda: f"{time.time_ns():020d}-{secrets.token_hex(4)}")
    """The name of the group's directory in the run's `served-groups`."""


class ServedGroupQueue(GroupQueue[ServedSlot]):
    stage = "serve"

    def __init__(self, context: RunContext, is_training_enabled: bool) -> None:
        super().__init__(context.config.lmpo, 0, 0)
        self.versions = context.versions
        self.last_error: str | None = None
        """The error message of the last step, if it failed."""
        self._context = context
        self._is_training_enabled = is_training_enabled
        self._training_claim: contextlib.ExitStack | None = None
        self._stored_groups = ServedGroups(context.run_directory.served_groups)
        self._waiter_count = 0

    def load_groups(self) -> None:
        """Queues the untrained groups that an earlier server saved, with their rewarded episodes."""
        for name, rows in itertools.groupby(self._stored_groups.read_samples(), lambda row: row[0].parent.name):
            stored_samples = [sample for _, sample in rows]
            if len(stored_samples) < 2 or name in self.versions.progress.served_groups:
                self._stored_groups.delete_group(name)
                continue
            self._claim_training()
            samples = tuple(sample for stored_sample in stored_samples for sample in stored_sample.group.samples)
            slot = self.reserve_slot()
            slot.step, slot.name = stored_samples[0].step, name
            self.complete_slot(slot, dataclasses.replace(stored_samples[0].group, samples=samples))

    def close(self) -> None:
        if self._training_claim:
            self._training_claim.close()

    async def save_sample(self, slot: ServedSlot, task: str, sources: tuple[str, ...], group: Group) -> None:
        """Saves one rewarded episode durably. `group` contains only that sample."""
        stored_sample = StoredSample(step=slot.step, wording=compute_wording_key(task), sources=sources, group=group)
        try:
            await asyncio.to_thread(self._stored_groups.save_sample, slot.name, stored_sample)
        except OSError as error:
            directory = self._context.run_directory.served_groups
            raise ServiceError(f"Cannot write in {directory}: {error}. {get_remedy(error)}") from None

    def can_train(self, key: ApiKey) -> bool:
        return key.can_train and self._is_training_enabled

    async def wait_for_slot(self, has_slot: Callable[[], bool]) -> None:
        """Waits until the queue has a free slot, or `has_slot()` is true."""
        self._claim_training()
        serve = self._context.config.serve
        # Waiters may use only half of serve.max_replies, so that the turns and rewards they wait for are admitted.
        has_too_many_waiters = 2 * self._waiter_count >= serve.max_replies
        self._waiter_count += 1
        try:
            async with asyncio.timeout(0 if has_too_many_waiters else serve.pace_seconds):
                await self.wait_until(lambda: len(self.slots) < self.capacity or has_slot())
        except TimeoutError:
            message = f"The training queue is full ({self.capacity} groups, per lmpo.max_lag). Reward the oldest."
            raise ApiError(429, "learner_behind", message) from None
        finally:
            self._waiter_count -= 1

    def reserve_slot(self) -> ServedSlot:
        self.slots.append(ServedSlot(self.step, "", asyncio.get_running_loop().create_future()))
        return self.slots[-1]

    def complete_slot(self, slot: ServedSlot, group: Group | None) -> None:
        """If `group` is None, withdraws the slot."""
        if group is None:
            self.slots.remove(slot)
            self._stored_groups.delete_group(slot.name)
        else:
            slot.task_id = group.task_id
            samples = tuple(sample.strip_for_training() for sample in group.samples)
            slot.result.set_result(dataclasses.replace(group, samples=samples))
        self.notify_waiters()

    def get_progress_changes(self, slots: Sequence[ServedSlot]) -> dict[str, Any]:
        progress = self.versions.progress
        return {
            "served_steps": self.step + 1,
            "served_groups": tuple(slot.name for slot in slots),
            "before_serving": progress.current or "" if progress.before_serving is None else progress.before_serving,
        }

    async def finish_step(self, slots: Sequence[ServedSlot], row: dict[str, Any]) -> None:
        self.last_error = None
        for slot in slots:
            self._stored_groups.delete_group(slot.name)
        log.info("LMPO step %d: mean reward %.2f, composer %d", self.step, row["mean_reward"], row["version"])

    async def handle_error(self, error: HiveError) -> None:
        """Serving continues, and the step's groups stay on disk."""
        self.last_error = str(error)
        log.error("An LMPO step failed, and its groups are kept for the next start: %s", error)
        await self.wait_for_step()
        self.step = self.versions.progress.served_steps  # The step may have been committed, and not published.
        self.release_step()

    def _claim_training(self) -> None:
        """The claim is held from the first training group until the server stops."""
        if self._training_claim is None:
            claim = contextlib.ExitStack()
            try:
                claim.enter_context(self.versions.claim_training())
            except InputError as error:
                raise ApiError(409, "conflict", str(error)) from None
            self._training_claim, progress = claim, self.versions.progress
            self.step, self.schedule_offset = progress.served_steps, progress.lmpo_steps - progress.lmpo_offset
