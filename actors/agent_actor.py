"""The actor that hosts agents and runs episodes beside them, with their teams, environments and graders."""

import gc
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from ..protocols.rollouts import Group
from .agent_host import AgentHost, MemoryDependencies
from .episode_runner import Assignment, EpisodeRunner
from .group_outbox import GroupOutbox, GroupReference
from .runtime.serialization import deserialize_user_value

# At the default gc threshold, in-flight turns survive collections and trigger full ones that traverse the whole cache.
_OBJECTS_PER_COLLECTION = 50_000


class AgentActor(AgentHost):
    deferrable_methods = ("run_job",)
    """Jobs that are returned together are replaced together, so they share the driver's calls and later batches."""

    def __init__(self, dependencies: MemoryDependencies, name: str) -> None:
        super().__init__(dependencies)
        self._episode_counter = itertools.count()
        self._outbox = GroupOutbox(name)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)

    async def run_job[T](
        self, assignment: Assignment, actor_index: int, job: Callable[..., Awaitable[T]], task: bytes, *args: Any
    ) -> T:
        """Runs `job(runner, task, *args)`. `task` is pickled separately, so that a bad one fails only its own job."""
        runner = EpisodeRunner(assignment, self, actor_index, self._episode_counter, self._outbox)
        return await job(runner, deserialize_user_value(task), *args)

    async def get_group(self, reference: GroupReference) -> Group | None:
        return self._outbox.get(reference)
